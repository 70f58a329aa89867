"""After a green `check`, production is served, however it is started."""

import json
import shutil
import sys

import pytest

from tests import double
from tests.jits.conftest import release_of

LIBRARY = """
import sys, kbundle
only = ["toy.fill"] if sys.argv[1:] else "toy.fill"
served = kbundle.serve("app.kbundle", on_miss="error", only=only)
import main
print(served.stats.loads, served.stats.misses)
"""
ONE = "fill(X, 64, BLOCK=32)\n"
TUNED = """
    configs = [{"BLOCK": block} for block in (32, 64, 128)]
    tuned = toy.Tuned(fill, configs, lambda config: str(config["BLOCK"]) not in sys.argv)
    tuned(1, X, 1024), tuned(1, X, 1001)
"""


def test_every_config_that_could_win_ships_for_later_calls_and_check_misses_them(app):
    assert app.program(TUNED).json("ship")["prune"]["candidates"] == 6
    assert app.served(128)[0] == app.stock(128)
    (path,) = app.folder.rglob("traces/*.json")
    trace = json.loads(path.read_text())
    uses = trace["captured"]["launches"]
    uses[:] = [use for use in uses if ["n", "i32"] not in use["arguments"]]  # The second call.
    path.write_text(json.dumps(trace))
    assert app.json("prune")["candidates"] == 3
    (miss,) = app.json("check", status=1)["misses"]
    assert "no toy.fill with n=i32 " in miss["message"]


def test_namesakes_in_two_files_both_stay_when_one_file_is_edited(app):
    app.program("import runpy\nfor name in 'ab': runpy.run_path(f'{name}/k.py', globals())")
    kernel = "toy.Kernel('fill', TEXT + '// {}')(X, 64, BLOCK=32)\n"
    app.write({f"{name}/k.py": kernel.format(name) for name in "ab"})
    assert app.json("ship")["prune"]["candidates"] == 2
    app.write({"a/k.py": kernel.format("a") + "# A comment.\n"})
    assert "was made before a/k.py changed" in app.fails("prune")


@pytest.mark.parametrize("start", ["PYTHONPATH=. {} main.py", "{} -E path.py", "{} -I path.py"])
def test_a_process_that_loses_pythonpath_is_captured_and_served(app, site, tmp_path, start):
    python = tmp_path / "env/bin/python"
    app.python("-m", "venv", "--without-pip", python.parents[1])
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    (packages / "_all.pth").write_text("\n".join([*app.path, *filter(None, sys.path)]))
    shutil.copy(site / "kbundle/startup/kbundle.pth", packages)
    app.program("fill(X, 64, BLOCK=int(os.environ.get('BLOCK', 32)))")
    app.write({"path.py": "import main", "start.sh": start.format(python)})
    app.edit("kbundle.toml", '"python", "main.py"', '"sh", "start.sh"')
    assert app.json("ship")["prune"]["candidates"] == 1
    serve = "run", "app.kbundle", "--on-miss", "error", "--", "sh", "start.sh"
    assert "KernelMissingError" in app.run(*serve, gpus=[double.H100], status=1, BLOCK="64").stderr


def test_another_release_of_the_jit_fails_doctor_and_a_strict_run_at_once(app):
    app.program(ONE).json("ship")
    app.write(release_of("toy", "1.1"))
    for words in (
        ["doctor", "app.kbundle"],
        ["run", "app.kbundle", "--on-miss", "error", "--", "true"],
    ):
        printed = app.run(*words, gpus=[double.H100], status=1).stderr
        assert "compiled by Toy 1.0, and this is Toy 1.1" in " ".join(printed.split())
    assert app.run("run", "app.kbundle", "--", "true").stderr == ""


def test_the_report_says_that_what_is_skipped_still_compiles(app):
    body = ONE + "try: twin.Kernel('fill', 'bad')(X, 64, BLOCK=32)\nexcept Exception: pass"
    report = app.program(body, 'skip = ["twin.*"]').json("ship")
    for stage in ("replay", "check"):
        assert "twin.fill to a JIT, so production still compiles" in report[stage]["notes"][0]


def test_only_leaves_every_other_kernel_and_jit_untouched(app):
    body = """
        fill(X, 64, BLOCK=32)
        if sys.argv[1:]:
            toy.Kernel("other", TEXT.replace("fill", "other"))(X, 64, BLOCK=32)
            toy.Tuned(twin.Kernel("fill", TEXT), [{"BLOCK": 32}, {"BLOCK": 64}])(1, X, 64)
    """
    app.program(body).json("ship")
    app.write({"library.py": LIBRARY})
    log = app / "misses.jsonl"
    strict = {"gpus": [double.H100], "KBUNDLE_MISS_LOG": str(log)}
    assert app.python("library.py", "all", **strict).stdout.split() == ["1", "0"]
    serve = "run", "app.kbundle", "--on-miss", "error", "--only", "toy.f*", "--", sys.executable
    assert (app.run(*serve, "main.py", "all", **strict).stderr, log.exists()) == ("", False)
    misspelt = app.run("run", "app.kbundle", "--only", "fill", "--", "true").stderr
    assert "`only` has 'fill', which no kernel" in misspelt
    assert "not a list" in app.python("library.py", status=1).stderr


def test_skip_unservable_names_the_lines_that_it_passes_over(app):
    app.program("fill(X, 64, BLOCK=int([*sys.argv, 32][1]))").json("ship")
    log = app / "misses.jsonl"
    for block in (2000, 64):
        app.served(block, status=1, KBUNDLE_MISS_LOG=str(log))
    log.write_bytes(b"\xc3(\0\n" + log.read_bytes())
    assert "--skip-unservable" in app.fails("prune", "--trace", log)
    report = app.json("prune", "--trace", log, "--skip-unservable")
    assert report["candidates"] == 2
    assert all(f"misses.jsonl:{line}" in " ".join(report["notes"]) for line in (1, 2))


def test_a_jit_that_a_fork_has_brought_works_and_is_a_release_of_its_own(app, site):
    fork = {"METADATA": "Name: fbtoy\nVersion: 1.0\n", "top_level.txt": "toy\n"}
    app.write({f"fbtoy-1.0.dist-info/{name}": text for name, text in fork.items()})
    app.write({"toy-1.0.dist-info/METADATA": "Name: toy\nVersion: 1.0\n"})
    version = "from kbundle.system.versions import *; print(installed_version('toy'))"
    assert app.python("-c", version).stdout == "1.0\n"
    shutil.rmtree(app / "toy-1.0.dist-info")
    assert app.python("-c", version).stdout == "1.0 (fbtoy)\n"


@pytest.mark.parametrize(
    "launcher", ["", "import subprocess; subprocess.run([sys.executable, 'fail.py'], check=True)"]
)
def test_a_failed_workload_is_reported_by_its_exception(app, launcher):
    app.program(launcher or "import fail")
    app.write({"fail.py": "raise OSError('the cause\\n\\nAdvice.')"})
    error = app.json("replay", status=1)["error"]
    assert error.splitlines()[0].endswith("status 1: OSError: the cause")


def test_a_failure_also_names_a_release_that_is_not_supported(app, site):
    app.program("raise RuntimeError('a static runtime')")
    app.write({"toy.py": (site / "toy.py").read_text().replace('"1.0"', '"2.0"')})
    assert "this is Toy 2.0, and kbundle supports" in app.json("replay", status=1)["error"]
