"""Builds that are unlike a JIT's usual ones. Each is served as the real tools would leave it."""

import shutil

import pytest

from tests.toolkit.conftest import CUBIN

pytestmark = pytest.mark.nvcc
TRUSTED = "--host-code"
START = "import ctypes, jit, os, subprocess\nos.chdir(jit.HERE)\nrun = subprocess.check_call\n"
NINJA = """
    rule object
      command = c++ -fPIC -c $in -o $out
    rule library
      command = c++ -shared -fPIC $in $libraries -o $out
    build ./out/host.o: object host.cpp
    build out/libhost.so: library out/host.o
    build out/m.so: library m.cpp | out/libhost.so
      libraries = -Lout -lhost '-Wl,-rpath,$$ORIGIN'
    default out/m.so
"""
CALLER = 'extern "C" int answer();\nextern "C" int f() { return answer(); }'


def test_ninja_leaves_every_library_in_a_folder_that_it_makes(jit):
    main = f"{START}run(['ninja'])\nprint(ctypes.CDLL('out/m.so').f())"
    jit.program(main, "host_code = true").write({"build.ninja": NINJA, "m.cpp": CALLER}).run("ship")
    shutil.rmtree(jit / "out", ignore_errors=True)
    assert jit.served(TRUSTED).stdout == "42\n"


def test_a_library_that_would_load_another_by_this_machines_path_is_left_out(jit):
    main = f"""{START}
run("nvcc -shared -Xcompiler -fPIC host.cpp -o libhost.so".split())
run([*"nvcc -shared -Xcompiler -fPIC m.cpp -o m.so".split(), jit.HERE / "libhost.so"])"""
    jit.program(main, "host_code = true").write({"m.cpp": CALLER})
    (left,) = jit.json("replay")["uncaptured"]
    assert "libhost.so by that path" in left["cause"]


def test_a_file_that_the_assembler_embeds_is_held_whatever_its_name(jit):
    main = f"{START}run('nvcc -c blob.cpp'.split())"
    files = {"blob.cpp": r'asm(".incbin \"blob.so\"");', "blob.so": "1"}
    jit.program(main, "host_code = true").write(files).run("ship")
    assert "blob.so differs" in jit.write({"blob.so": "2"}).served(TRUSTED, status=1).stderr


def test_an_output_goes_through_its_link_and_its_depfile_serves_make(jit):
    jit.program(f"{START}run('nvcc -cubin -MMD -MP -Iinclude scale.cu -o k.cubin'.split())")
    (jit / "k.cubin").symlink_to("real.cubin")
    jit.run("ship")
    jit.served()
    assert (jit / "real.cubin").read_bytes().startswith(b"\x7fELF")
    rule, *_, last = (jit / "k.d").read_text().splitlines()
    assert (rule.split()[0], last) == ("k.cubin", f"{jit / 'include/factor.h'}:")


def test_a_damaged_bundle_says_so_at_a_build(jit):
    jit.program(CUBIN).write({"app.kbundle": b"\x89KBUNDLE"})
    assert "app.kbundle is damaged" in jit.served(on_miss="compile", tools=True).stderr
