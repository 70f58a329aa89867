"""What a dry workload finds in its home, and what it leaves in the real one."""

import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from kbundle.dryrun.home import private_home


@pytest.fixture
def home(tmp_path):
    (tmp_path / "real").mkdir()
    return tmp_path / "real"


@pytest.fixture
def shell(tmp_path, home):
    def shell(script, **more):
        inherited = {"HOME": str(home), "PATH": os.defpath, **more}
        with private_home(tmp_path / "scratch", inherited) as variables:
            command = ["sh", "-ec", f"cd; {script}"]
            return subprocess.check_output(command, env=inherited | variables, text=True)

    return shell


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_caches_are_read_and_never_written(home, shell):
    files = {".triton/autotune/times": "a", ".cache/lib/1/sm90/times": "b", ".local/share/x/t": "c"}
    write(home, files)
    for private in (".cache", ".cache/lib", ".local", ".triton/autotune/times"):
        (home / private).chmod(0o700)
    script = "".join(f"cat {name}; echo 0 > {name}; echo 0 > {name}.new; " for name in files)
    assert shell(script + "mkdir .flaggems; echo 0 > .flaggems/times") == "abc"
    assert contents(home) == files


def test_an_empty_home_stays_empty(home, shell):
    shell("mkdir -p .cache/lib; echo 0 > .cache/lib/times")
    assert list(home.iterdir()) == []


def test_a_cache_on_another_disk_is_protected(tmp_path, home, shell):
    write(tmp_path, {"linked/lib/times": "a", "named/lib/times": "b"})
    (home / ".cache").symlink_to(tmp_path / "linked")
    script = "for f in .cache/lib/times $XDG_CACHE_HOME/lib/times; do cat $f; echo 0 > $f; done"
    assert shell(script, XDG_CACHE_HOME=str(tmp_path / "named")) == "ab"
    assert [contents(tmp_path / name)["lib/times"] for name in ("linked", "named")] == ["a", "b"]


def test_a_large_open_database_is_copied_with_its_journal(tmp_path, home):
    (home / ".flaggems").mkdir()
    with closing(sqlite3.connect(home / ".flaggems/times.db", isolation_level=None)) as real:
        real.executescript("pragma journal_mode=wal; create table t as select zeroblob(2000000)")
        with private_home(tmp_path / "scratch", {"HOME": str(home)}) as variables:
            path = Path(variables["HOME"], ".flaggems/times.db")
            with closing(sqlite3.connect(path, isolation_level=None)) as copy:
                assert copy.execute("delete from t").rowcount == 1
        assert real.execute("select count(*) from t").fetchone() == (1,)


def test_visible_work_ends_up_in_the_real_home(home, shell):
    write(home, {"data/in": "in", "result": "old", "out/earlier": "earlier"})
    shell("""
        cp data/in data/copy; mkdir run; printf new > run/log; ln -s ~/run latest
        printf new > draft; mv draft result; rm -r out; mkdir out; printf later > out/later
    """)
    assert (home / "latest").readlink() == home / "run"
    (home / "latest").unlink()
    assert contents(home) == {
        "data/in": "in",
        "data/copy": "in",
        "run/log": "new",
        "result": "new",
        "out/earlier": "earlier",
        "out/later": "later",
    }


def test_rotated_files_are_all_kept(home, shell):
    write(home, {"log": "1", "log.1": "2"})
    shell("mv log.1 log.2; mv log log.1; printf 0 > log")
    assert contents(home) == {"log": "0", "log.1": "1", "log.2": "2"}


def test_a_workload_that_fails_keeps_its_work(home, shell):
    with pytest.raises(subprocess.CalledProcessError):
        shell("printf a > log; false")
    assert contents(home) == {"log": "a"}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("store", ["$HF_HOME", ".cache/huggingface"])
def test_downloads_are_kept(home, shell, store, exists):
    if exists:
        (home / ".cache/huggingface").mkdir(parents=True)
    shell(f"mkdir -p {store}/hub; printf weights > {store}/hub/model")
    assert contents(home) == {".cache/huggingface/hub/model": "weights"}


def test_packages_keep_their_paths_and_the_users_variables_stand(home, shell):
    assert shell("echo $PYTHONUSERBASE $HF_HOME", HF_HOME="/models") == f"{home}/.local /models\n"


def test_credentials_are_not_copied_and_may_be_renewed(home, shell):
    write(home, {".netrc": "old", ".cloud/token": "old"})
    for name in contents(home):
        (home / name).chmod(0o600)
    shell("test -L .netrc; printf new > .netrc; printf new > .draft; mv .draft .cloud/token")
    assert contents(home) == {".netrc": "new", ".cloud/token": "new"}


def test_a_huge_home_is_mirrored_in_part_and_readable_in_full(tmp_path, home, shell):
    write(home, {f".cache/{i}/{j}": "x" for i in range(30) for j in range(100)})
    write(home, {".triton/a/b/times": "real"})
    (home / ".loop").symlink_to(home)
    assert shell("echo 0 > .triton/a/b/times; cat .cache/*/*") == "x" * 3000
    assert (home / ".triton/a/b/times").read_text() == "real"
    assert sum(len(d) + len(f) for _, d, f in os.walk(tmp_path / "scratch")) < 500


@pytest.mark.parametrize("real", ["/proc/nonexistent", os.devnull])
def test_a_home_that_is_no_folder_is_harmless(shell, real):
    shell("mkdir -p .cache/lib", HOME=real)


def test_work_that_cannot_be_kept_is_a_warning(shell):
    with pytest.warns(UserWarning, match="/proc/nonexistent/log is lost"):
        shell("touch log", HOME="/proc/nonexistent")


def test_with_no_variable_the_home_is_the_accounts(tmp_path, home, monkeypatch):
    write(home, {"data": "a"})
    monkeypatch.setattr("pwd.getpwuid", lambda _: SimpleNamespace(pw_dir=str(home)))
    with private_home(tmp_path / "scratch", {}) as variables:
        assert Path(variables["HOME"], "data").read_text() == "a"
