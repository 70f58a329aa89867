"""What a dry workload may really write, and what it finds in the place of the rest."""

import re
import socket

import pytest

from tests.isolation.conftest import machines, with_either, with_landlock, with_overlay
from tests.project import ROOT

SAVING = """
    for path in sys.argv[1:] or ("reports/a", "one.xml", "v1.0/b", "~/logs/c", "given/d", "lost"):
        subprocess.run(f"echo real > {path}", shell=True)
"""


@with_either
def test_only_what_writes_names_is_kept(site):
    site.program(SAVING, 'writes = ["reports", "one.xml", "unused.xml", "v1.0/", "~/logs"]')
    before = site.hand_over().files()
    report = site.json("replay", "--writes", "given")
    kept = ["app/reports/a", "app/one.xml", "app/v1.0/b", "logs/c", "app/given/d"]
    new = {path for path in site.files().keys() - before if (site.root / path).is_file()}
    assert new == {f"home/{path}" for path in kept}
    assert {(site.home / path).read_text() for path in kept} == {"real\n"}
    if site.machine.startswith("full"):
        assert (report["discarded"], report["notes"]) == (["lost"], [])
    else:
        assert f"denied writing to {site / 'lost'}, because" in report["notes"][0]

    report = site.json("check", "--writes", "x", "--", "python", "main.py", "x/a", "reports/b")
    assert "reports/b" in (report["discarded"] or report["notes"])[0]
    assert (site / "x/a").exists()
    assert not (site / "reports/b").exists()


@with_either
def test_downloads_are_kept_and_computed_results_are_not(site):
    site.write({"../.cache/huggingface/token": "secret", "../.cache/pip/old": ""}).program("""
        def folder(variable, usual):
            (path := Path(os.environ.get(variable) or usual)).mkdir(parents=True, exist_ok=True)
            return path

        cache = folder("XDG_CACHE_HOME", home / ".cache")
        hub_home = folder("HF_HOME", cache / "huggingface")
        assert (hub_home / "token").read_text() == "secret"
        for place in (
            folder("HF_HUB_CACHE", hub_home / "hub"),
            folder("TORCH_HOME", cache / "torch") / "hub",
            folder("PIP_CACHE_DIR", cache / "pip"),
            folder("HF_DATASETS_CACHE", hub_home / "datasets"),
            folder("TRITON_CACHE_DIR", home / ".triton"),
            folder("", cache / "tuner"),
            Path(tempfile.gettempdir()),
        ):
            (place / "new").write_text("written")
            (place / "new").chmod(0o600)
    """)
    before = site.hand_over().files()
    site.output("replay")
    stores = ("huggingface/hub", "torch/hub", "pip")
    assert site.files().keys() - before == {f"home/.cache/{store}/new" for store in stores}


@with_either
def test_a_model_that_was_downloaded_before_cannot_be_saved_over(site):
    model = site.home / ".cache/huggingface/hub/models--a--b"
    site.write({model / "blobs/old": "trained", model / "refs/main": "1"})
    (model / "snapshots/1").mkdir(parents=True)
    (model / "snapshots/1/weights").symlink_to("../../blobs/old")
    (site / "base").symlink_to(model / "snapshots/1")
    site.program(f"""
        for line in ("echo 0 > base/weights", "echo 0 > base/.new; mv base/.new base/weights"):
            assert subprocess.run(line, shell=True).returncode
        os.chdir({str(model)!r})
        Path("blobs/new.incomplete").write_text("fetched")
        os.rename("blobs/new.incomplete", "blobs/new")
        os.symlink("../../blobs/new", "snapshots/1/config")
        Path("refs/main").write_text("2")
    """)
    (note,) = site.hand_over().json("replay")["notes"]
    assert f"{model}/blobs/old" in note
    assert [(site / "base" / name).read_text() for name in ("weights", "config")] == [
        "trained",
        "fetched",
    ]


@machines("full", "docker")
def test_a_store_that_is_set_to_the_project_does_not_expose_it(site):
    site.env |= {"HF_HUB_CACHE": ".", "PIP_CACHE_DIR": str(site.home)}
    before = site.program(SAVING).files()
    site.output("replay")
    assert site.files() == before


@with_overlay
def test_a_server_of_this_machine_is_still_reached_by_its_socket(site):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := str(site.root / "elsewhere/socket"))
        server.listen()
        server.setblocking(False)
        site.program(f"import socket; socket.socket(socket.AF_UNIX).connect({path!r})")
        site.hand_over().output("replay")
        server.accept()[0].close()


@machines("neither", "neither+user")
def test_with_no_isolation_a_dry_run_is_refused_unless_it_may_write_anywhere(site):
    before = site.program(SAVING).hand_over().files()
    for command in ("replay", "check", "ship"):
        assert "--writes /" in site.json(command, "--writes", ".", status=1)["error"]
    assert site.files() == before
    assert site.json("doctor")["isolation"] is None
    site.output("ship", "--writes", "/")
    assert (site / "lost").exists()
    site.program("", 'writes = ["/"]').hand_over().output("check")


@machines("full+user", "docker")
def test_doctor_names_the_level(site):
    level = "landlock" if site.machine == "docker" else "overlay"
    assert site.hand_over().json("doctor")["isolation"] == level


@machines("ubuntu+user")
def test_the_documented_workflow_needs_no_namespace(site):
    workflow = (ROOT / "docs/ci.md").read_text().partition("```yaml")[2].partition("```")[0]
    lines = re.findall(r"run: (kbundle .*)", workflow.replace("llm.kbundle", "app.kbundle"))
    commands = [command.split()[1:] for line in lines for command in line.split("&&")]
    assert {"replay", "check"} < {command[0] for command in commands}
    site.env["KBUNDLE_CACHE"] = str(site / ".kbundle-cache")
    site.program("").hand_over()
    for command in commands:
        if command != ["tune"]:  # That needs a GPU, and is no dry run.
            site.output(*command)


@with_landlock
def test_pytest_runs_with_its_report_and_its_temporary_folders(site):
    test = "def test_it(tmp_path):\n import main\n (tmp_path / 'file').touch()"
    site.program("").write({"test_it.py": test}).hand_over()
    pytest_ = "python", "-m", "pytest", "--junitxml=reports/junit.xml"
    site.output("check", "--writes", "reports", "--", *pytest_)
    assert 'failures="0"' in (site / "reports/junit.xml").read_text()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ('writes = [""]', "writes[0]: the path is empty"),
        ('writes = ["logs/*.log"]', "It takes no pattern or variable"),
        ("writes = 3", "writes: expected a string"),
        ('writes = ["main.py/x"]', "main.py/x, which cannot be made: Not a directory"),
    ],
)
@machines("full")
def test_a_bad_path_in_writes_is_a_usage_error(site, key, message):
    assert message in site.program("", key).json("replay", status=2)["error"]
