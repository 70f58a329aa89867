import json
import os
import pty
import shutil
import subprocess
import sys

import pytest

from kbundle.cli.main import main
from tests import double as driver_double
from tests import sample
from tests.project import RECIPES, Project

HOSTILE = "[b]<script>|*x*_&"


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """old.kbundle, and then demo.kbundle after edits to the source, the recipe and the workload."""
    project = Project(tmp_path_factory.mktemp("shipped"))
    sample.write(project, "scale('float32', 8), scale('int32', 8)").run("ship")
    shutil.copy(project / sample.BUNDLE, project / "old.kbundle")
    sample.write(project, "scale('float32', 8)").edit("include/deep/two.h", "2", "3")
    project.edit("kbundle.toml", "[kernels.fill]", f'[kernels."{HOSTILE}"]\nkeep = true')
    spill = "volatile float a[99]; for (int i = 0; i < value; ++i) a[i] = x[i]; *x = a[int(*x)];"
    project.edit("kernels.cu", "x[threadIdx.x] = value;", spill)
    project.run("ship")
    return project


def test_init_writes_the_quickstart_and_overwrites_nothing(project):
    project.run("init", "demo")
    for path in (project / "demo").iterdir():
        assert path.read_bytes() == (RECIPES / "quickstart" / path.name).read_bytes()
    project.write({"other/workload.py": "mine"})
    assert "workload.py" in project.fails("init", "other", status=2)
    assert [(p.name, p.read_text()) for p in (project / "other").iterdir()] == [
        ("workload.py", "mine")
    ]


def test_ship_shows_what_was_compiled_launched_and_shipped(shipped):
    lines = shipped.run("ship").stdout.splitlines()
    assert lines[0].startswith("Built    5 candidates for sm_90, ")
    assert lines[1] == "Launched 1 candidate, in 1 launch"
    assert lines[3].startswith("Shipped  2 of 5 candidates in demo.kbundle, ")


def test_every_command_takes_json():
    commands = [*main.commands.values(), *main.commands["cache"].commands.values()]
    plain = [c.name for c in commands if not any("--json" in p.opts for p in c.params)]
    assert plain == ["run", "cache"]


def test_an_error_is_json_too_when_asked(project):
    assert "no such recipe" in project.json("build", status=2)["error"]


def test_help_imports_nothing_heavy():
    program = "import sys, kbundle.cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"rich", "numpy", "zstandard", "cuda.bindings", "kbundle.runtime"} & set(modules)


def test_progress_is_bars_on_a_terminal_and_lines_in_a_log(shipped):
    assert shipped.run("replay").stderr == "Replaying: 0 of 1\nReplaying: 1 of 1\n"
    ours, theirs = pty.openpty()
    process = shipped.spawn("replay", stderr=theirs, env={"TERM": "xterm", "LANG": "C.UTF-8"})
    assert "Launched" in process.communicate()[0]
    assert "━" in os.read(ours, 65536).decode(errors="replace")
    os.close(ours), os.close(theirs)


def test_inspect_draws_bars_flags_spills_and_leaves_names_as_text(shipped):
    text = shipped.run("inspect", sample.BUNDLE).stdout
    assert "█" * 16 in text
    assert f"Spills   to local memory in 1 kernel: {HOSTILE}\n" in text
    assert "spills to 400 bytes" in shipped.run("inspect", sample.BUNDLE, HOSTILE).stdout
    assert shipped.run("inspect", sample.BUNDLE, "--all").stdout.count("spills") == 1


def test_the_page_is_self_contained_and_leaves_names_as_text(shipped):
    shipped.run("inspect", sample.BUNDLE, "--html")
    page = (shipped / "demo.kbundle.html").read_text()
    assert "[b]&lt;script&gt;|*x*_&amp;" in page
    assert "main on h100" in page
    assert not [word for word in ("<script", "src=", "href=", "url(") if word in page]
    assert "is not a page" in shipped.fails(
        "inspect", sample.BUNDLE, "--html", "kernels.cu", status=2
    )


def test_why_names_the_workloads_and_rules(shipped):
    assert (
        "scale(T=float, THREADS=128) for sm_90\n    main on h100"
        in shipped.run("why", sample.BUNDLE, "scale").stdout
    )
    assert shipped.json("why", sample.BUNDLE, HOSTILE)["candidates"][0]["kept_by"] == [
        "keep = true"
    ]
    assert "no workload launches it" in shipped.run("why", "old.kbundle", "fill").stdout
    assert "Did you mean 'scale'?" in shipped.fails("why", sample.BUNDLE, "scael", status=2)


def test_diff_shows_added_dropped_and_recompiled_candidates(shipped):
    report = shipped.json("diff", "old.kbundle", sample.BUNDLE)
    changes = [
        [(c["kernel"], c["params"].get("T")) for c in report[key]]
        for key in ("added", "dropped", "recompiled")
    ]
    assert changes == [[(HOSTILE, None)], [("scale", "int")], [("scale", "float")]]
    assert report["bytes"]["new"] == (shipped / sample.BUNDLE).stat().st_size
    assert (
        "No candidate, winner, rule or size changed"
        in shipped.run("diff", "old.kbundle", "old.kbundle").stdout
    )


def test_diff_shows_changed_rules(shipped, tmp_path):
    project = Project(shutil.copytree(shipped.folder, tmp_path / "edited"))
    project.edit("kbundle.toml", "block = 32", "block = 64")
    project.run("build"), project.run("prune", "-o", "new.kbundle")
    (change,) = project.json("diff", sample.BUNDLE, "new.kbundle")["rules"]
    assert change == {"kernel": HOSTILE, "key": "block", "old": '["32"]', "new": '["64"]'}


def test_markdown_leaves_names_as_text(shipped):
    text = shipped.run("diff", "old.kbundle", sample.BUNDLE, "--markdown").stdout
    assert r"| \[b\]\<script\>\|\*x\*\_\& | sm\_90 |" in text


def test_diff_why_and_the_page_show_winners(shipped, tmp_path):
    project = Project(shutil.copytree(shipped.folder, tmp_path / "tuned"))
    entries = {str(n): {"THREADS": n, "time": time} for n, time in ((128, 0.02), (256, 0.01))}
    cache = {"device_name": "h100", "tune_params_keys": ["THREADS"], "cache": entries}
    project.write({"cache.json": json.dumps(cache)})
    project.run("tune", "--import=cache.json", "--kernel=scale", "--bucket=8", "--param=T=float")
    project.run("ship")
    (change,) = project.json("diff", "old.kbundle", sample.BUNDLE)["winners"]
    assert (change["bucket"], change["old"], change["new"]) == (
        {"pow2(n)": 8},
        None,
        {"THREADS": 256},
    )
    assert "winner of (pow2(n)=8) on h100" in project.run("why", sample.BUNDLE, "scale").stdout
    project.run("inspect", sample.BUNDLE, "--html", "page.html")
    assert "2.00x" in (project / "page.html").read_text()


def test_extract_writes_only_inside_its_folder(project):
    sample.write(project).edit("kbundle.toml", "[kernels.fill]", '[kernels."../../up"]')
    project.run("build")
    (first, *_) = project.json("extract", sample.BUILD, "out")["files"]
    assert all(path.parent == project / "out" for path in project.folder.parent.rglob("*.cubin"))
    (project / first).unlink()
    (project / first).symlink_to(project / "kernels.cu")
    project.run("extract", sample.BUILD, "out")
    assert (project / "kernels.cu").read_text().startswith("#include")


@pytest.mark.parametrize("command", ["verify", "inspect", "doctor"])
def test_a_bad_bundle_is_a_failure_with_no_traceback(shipped, command):
    shipped.write({"cut.kbundle": (shipped / sample.BUNDLE).read_bytes()[:-1]})
    assert "cut.kbundle is damaged" in shipped.fails(command, "cut.kbundle")
    assert "is not a kbundle file" in shipped.fails(command, "kernels.cu")
    assert "cannot" in shipped.fails(command, "include")
    assert "cannot open" in shipped.fails(command, "absent")


@pytest.mark.parametrize(
    ("gpus", "driver", "status", "words"),
    [
        ([driver_double.H100], 13050, 0, "demo.kbundle runs on NVIDIA H100 80GB HBM3, with sm_90"),
        ([driver_double.H100, driver_double.L4], 13050, 1, "sm_90 needs capability 9.0"),
        ([driver_double.H100], 11080, 1, "Upgrade the driver"),
        ([], 13050, 1, "offers no GPU"),
    ],
)
def test_doctor_says_whether_a_bundle_runs_here(shipped, gpus, driver, status, words):
    process = shipped.spawn("doctor", sample.BUNDLE, env=driver_double.environment(gpus, driver))
    output = "".join(process.communicate())
    assert (process.returncode, words in output, "Compiler nvrtc 1" in output) == (
        status,
        True,
        True,
    ), output


def test_gpus_go_into_the_recipe_and_must_be_a_count(project):
    assert "--gpus is for a program" in project.fails("init", "--gpus", 2, status=2)
    project.run("init", "--device", "h100", "--gpus", 2, "--", "torchrun", "train.py")
    for wrong, complaint in {"0": "1 or more", "65": "at most 64", '"two"': "whole number"}.items():
        project.edit("kbundle.toml", "gpus = 2", f"gpus = {wrong}")
        assert complaint in project.fails("replay", status=2)
        project.edit("kbundle.toml", f"gpus = {wrong}", "gpus = 2")
