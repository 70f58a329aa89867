"""Machine code that has not changed is not read again, and what has is never missed."""

import glob
import os

import pytest

from kbundle.compiler import ready_files
from tests import sample
from tests.compiler.ready import made

pytestmark = [made.needs_tools, pytest.mark.usefixtures("cold_cache")]
BUILD = "kbundle-out/kernels.all.kbundle"
TABLE = 'source = "c/*.cubin"\nentry = "[ab]*"\n'
COMPILED = '[kernels.fill]\nsource = "k.cu"\nentry = "fill"'


@pytest.fixture
def run(project, monkeypatch):
    """Runs a command as a new process would, and gives its report and the files that it read."""
    monkeypatch.setattr(ready_files, "_SETTLED_NS", 0)
    read_bytes, seen = ready_files.read_bytes, set()
    monkeypatch.setattr(ready_files, "read_bytes", lambda p: seen.add(p.stem) or read_bytes(p))
    files = {f"c/{name}.cubin": made.one(name) for name in "abc"}
    files["k.cu"] = 'extern "C" __global__ void fill(int* x) { *x = 1; }'
    made.write(project, files, TABLE + COMPILED, calls='k["a"](None, grid=1, block=1)')

    def run(*words):
        for memory in (seen, ready_files._hashed, ready_files._hashed_sets):
            memory.clear()
        return project.json(*words), set(seen)

    return run


def test_a_second_ship_reads_only_what_ships_and_reports_the_same(project, run):
    first, read = run("ship")
    assert read == {*"abc"}
    before = (project / BUILD).stat().st_ino, (project / "kernels.kbundle").read_bytes()
    second, read = run("ship")
    assert read == {"a"}
    assert second["build"] == first["build"] | {"compiled": 0, "cached": 1}
    assert second["prune"] == first["prune"]
    assert before == ((project / BUILD).stat().st_ino, (project / "kernels.kbundle").read_bytes())


def test_a_build_for_some_targets_is_left_alone_too(run):
    first, _ = run("build", "--target", "sm_90")
    assert run("build", "--target", "sm_90") == (first | {"compiled": 0, "cached": 1}, set())


def test_an_edit_that_keeps_the_size_and_the_date_is_seen(project, run):
    run("build")
    was = (path := project / "c/b.cubin").stat()
    path.write_bytes(made.one("b", 2))
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert path.stat().st_size == was.st_size
    run("build")
    assert made.one("b", 2) in made.images(project, BUILD)


@pytest.mark.parametrize(
    ("change", "kernels"),
    [
        (lambda p: p.write({"c/a2.cubin": made.one("a2")}), {"a", "a2", "b", "fill"}),
        (lambda p: (p / "c/b.cubin").unlink(), {"a", "fill"}),
        (lambda p: p.edit("kbundle.toml", "[ab]", "[ac]"), {"a", "c", "fill"}),
        (lambda p: p.edit("kbundle.toml", COMPILED, ""), {"a", "b"}),
        (lambda p: p.run("build", "--target", "sm_80"), {"a", "b", "fill"}),
        (lambda p: (p / BUILD).write_bytes(damaged((p / BUILD).read_bytes())), {"a", "b", "fill"}),
    ],
    ids=["added", "removed", "pattern", "table", "target", "damaged"],
)
def test_a_build_is_made_again_after_any_change(project, run, change, kernels):
    run("build")
    change(project)
    run("build")
    project.run("verify", BUILD)
    assert sample.shipped(project, BUILD) == {(name, "sm_90") for name in kernels}


def damaged(data):
    return data[:100] + bytes([data[100] ^ 1]) + data[101:]


def test_a_compilers_new_output_is_built_though_no_source_changed(project, run, monkeypatch):
    run("build")
    before = made.images(project, BUILD)
    # As with a system header, which no fingerprint covers.
    monkeypatch.setattr("kbundle.providers.declared.freshness.change_since", lambda *_: None)
    project.edit("k.cu", "= 1", "= 2")
    run("build")
    assert len(set(made.images(project, BUILD)) - set(before)) == 1


@pytest.mark.parametrize("doubt", ["just changed", "whole seconds"])
def test_a_status_that_other_bytes_could_have_is_not_remembered(run, monkeypatch, doubt):
    if doubt == "just changed":
        monkeypatch.setattr(ready_files, "_SETTLED_NS", 10**12)
    else:
        monkeypatch.setattr(ready_files, "_settled", lambda s: (0, s.st_ino, s.st_size, 0, 10**9))
    run("build")
    assert run("build")[1] == {*"abc"}


@pytest.mark.parametrize(
    "source",
    ["*", "**", "**/*.c", "**/**/*.c", "a/**", "a/**/*", "*/*.c", "a/.*", "x/*", "*/b/2.c"],
)
def test_a_glob_means_what_it_does_to_python(project, source):
    project.write(dict.fromkeys(["0.c", "a/1.c", "a/.h.c", "a/b/2.c", ".d/3.c", "a/e.c/4"], "x"))
    for pattern in (source, f"{project.folder}/{source}"):
        found = glob.glob(pattern, root_dir=project.folder, recursive=True)
        expected = {path for path in found if (project / path).is_file()}
        assert ready_files.ReadyFiles(str(project.folder)).paths(pattern) == sorted(expected)
