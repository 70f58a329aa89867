from kbundle.cli.main import main

main(prog_name="kbundle")
