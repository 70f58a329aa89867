"""Whatever a dry workload does, and however it ends, the user's files stay as they were."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.isolation import operations
from tests.isolation.conftest import machines, with_either, with_landlock, with_overlay
from tests.isolation.machines import on

SEEDS = range(int(os.environ.get("SEEDS", 1)))
EVERY_MACHINE = machines("full", "full+user", "full+powerless", "docker", "ubuntu+user")


def result(output):
    return json.loads(output.partition("RESULT ")[2].splitlines()[0])


@EVERY_MACHINE
@pytest.mark.parametrize("number", SEEDS)
def test_random_operations_leave_the_real_tree_as_it_was(site, number):
    seed = f"{site.machine} {number}"
    trees = [site / "data", site.home / ".config", site.root / "elsewhere/shared"]
    for tree in trees:
        tree.mkdir()
        operations.plant(tree, random.Random(f"{seed} {tree.name}"))
    program = f"from tests.isolation.operations import run; run({seed!r}, *{[*map(str, trees)]})"
    before = site.program(program).hand_over().files()

    outcomes, held = result(site.output("replay")[1])
    assert site.files() == before

    # The same operations for real show that they bite, and what the workload should have seen.
    command = on(site.machine, sys.executable, "-m", operations.__name__, seed, *trees)
    real = subprocess.run(command, env=site.env, capture_output=True, text=True, check=True)
    assert len(site.files().items() ^ before.items()) > 20
    if site.machine.startswith("full"):
        assert [outcomes, held] == result(real.stdout)


@with_overlay
def test_every_run_reads_its_own_writes_and_starts_from_the_real_files(site):
    site.write({"out/ckpt.pt": "trained", "../run/model": "trained"}).program("""
        assert Path("out/ckpt.pt").read_text() == "trained" and not os.path.exists("new")
        Path("out/ckpt.pt").write_text("zeros")
        assert subprocess.check_output(["cat", "out/ckpt.pt"]) == b"zeros"
        Path("new").touch()
        (home / "archive").mkdir()
        shutil.move(home / "run", home / "archive/run-1")
        (home / "run").mkdir()
        (home / "run/log").touch()
        assert (home / "archive/run-1/model").read_text() == "trained"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "passing").touch()
    """)
    before = site.hand_over().files()
    report = site.json("ship")
    assert site.files() == before
    assert report["replay"]["discarded"][:2] == ["new", "out/ckpt.pt"]
    assert report["replay"]["discarded"] == report["check"]["discarded"]
    assert str(site.home / "run/log") in report["check"]["discarded"]
    (line,) = [line for line in site.output("ship")[0].splitlines() if "thrown away" in line]
    assert f"changes to {len(report['replay']['discarded'])} files" in line
    assert "new, out/ckpt.pt, /" in line


@with_either
def test_killing_kbundle_loses_nothing_and_leaves_nothing(site):
    site.write({"../model": "trained"}).program("""
        subprocess.run("mkdir -p ~/.cache/app && mv ~/model ~/.cache/app", shell=True)
        os.makedirs(closed := tempfile.mkdtemp() + "/closed/inside")
        os.chmod(closed + "/..", 0)
        print("moved")
        time.sleep(100)
    """)
    before, process = site.hand_over().files(), site.start("replay")
    assert any("moved" in line for line in process.stderr)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    for _ in range(600):
        if not any((site.root / "tmp").iterdir()):
            break
        time.sleep(0.05)
    assert site.files() == before


@with_overlay
def test_what_a_real_job_saves_during_a_replay_stands(site):
    site.write({"../results/model": "old"}).program(
        """
        (home / "results/model").write_text("zeros")
        print("saved")
        while not os.path.exists("signals/done"):
            time.sleep(0.01)
        """,
        'writes = ["signals"]',
    )
    process = site.hand_over().start("replay")
    assert any("saved" in line for line in process.stderr)
    site.write({"../results/model": "the real job's", "signals/done": ""})
    process.communicate()
    assert process.returncode == 0
    assert (site.home / "results/model").read_text() == "the real job's"


@with_landlock
def test_a_failure_names_the_denied_path_although_the_program_does_not(site):
    site.write({"out/ckpt.pt": "trained"}).program("""
        os.makedirs("out", exist_ok=True)
        Path("absent").unlink(missing_ok=True)
        subprocess.run("echo zeros > out/ckpt.pt 2> /dev/null", shell=True, capture_output=True)
        sys.exit("saving failed")
    """)
    error = site.hand_over().json("replay", status=1)["error"]
    assert f"denied writing to {site / 'out/ckpt.pt'}, because" in error
    assert "`writes`" in error
    assert (site / "out/ckpt.pt").read_text() == "trained"


@with_either
def test_what_shared_memory_held_is_safe_and_programs_can_still_use_it(site):
    theirs = f"/dev/shm/kbundle-test-{os.urandom(6).hex()}"
    site.program(f"""
        import multiprocessing
        with multiprocessing.Lock():
            subprocess.run("echo zeros > {theirs}/model; mv {theirs} {theirs}.old", shell=True)
        Path("{theirs}.new").touch()
    """)
    try:
        subprocess.run(f"umask 0; mkdir {theirs}; echo trained > {theirs}/model", shell=True)
        site.hand_over().output("replay")
        assert subprocess.check_output(["cat", f"{theirs}/model"]) == b"trained\n"
        assert not os.path.exists(f"{theirs}.new")
    finally:
        shutil.rmtree(theirs)


@machines("full", "full+user")
def test_a_mount_inside_the_home_folder_hides_nothing_and_keeps_nothing(site):
    if os.geteuid():
        pytest.skip("only root can mount for the test")
    (site.home / "disk").mkdir()
    site.env["TEST_MOUNTS"] = str(site.home / "disk")
    site.write({"../notes": "mine"}).program("""
        assert (home / "notes").read_text() == "mine"
        for path in (home / "disk/new", home / ".cache/new", Path("new")):
            path.write_text("zeros")
            assert path.read_text() == "zeros"
        (home / "notes").write_text("zeros")
    """)
    before = site.hand_over().files()
    report = site.json("replay", status=site.machine != "full")
    assert site.files() == before
    if site.machine == "full":
        assert str(site.home / "disk/new") in report["discarded"]
    else:
        assert f"Read-only file system: '{site.home}/notes'" in report["error"]
        assert "beside a mount point" in report["error"]


@machines("full+user")
def test_a_user_writes_below_folders_that_are_roots_and_is_told_what_cannot_be_copied(site):
    if os.geteuid():
        pytest.skip("only root can give files away")
    site.env["RESULTS"] = str(results := site.root / "elsewhere/users/me")
    results.mkdir(parents=True)
    site.write({"teams": "ours"}).program("""
        Path(os.environ["RESULTS"], "model").touch()
        assert not os.access(os.environ["RESULTS"] + "/..", os.W_OK)
        Path("teams").write_text("zeros")
    """)
    site.hand_over()
    os.chown(results.parent, 0, 0)
    os.chown(site / "teams", -1, 99)
    error = site.json("replay", status=1)["error"]
    assert "'teams'" in error
    assert "another user or group" in error
