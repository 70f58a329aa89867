import sys
import tracemalloc
from pathlib import Path

import pytest

import kbundle
from kbundle.binaries.cubin import Cubin
from tests import sample
from tests.compiler.ready import made
from tests.double import A100

pytestmark = made.needs_tools
BUILD = "kbundle-out/kernels.all.kbundle"
PUT = 'k["{}"](kbundle.empty(1, "int32"), grid=1, block=1)\n'
SWEEP = """
    source = "c/put_{STEP}.cubin"
    entry = "put*"
    signature = { x = "int*" }
    tune = { STEP = [1, 2, 3] }
"""


@pytest.mark.parametrize("target", ["sm_75", "sm_90", "sm_90a", "sm_100", "sm_100f", "sm_120a"])
def test_a_cubin_tells_its_own_target(target):
    assert str(Cubin(made.one(target=target)).target) == target


def test_a_kept_file_ships_byte_for_byte_and_its_other_kernels_are_named(project, monkeypatch):
    table = 'source = "k.cubin"\nentry = "*"'
    made.write(project, {"k.cubin": made.cubin("sm_90a")}, table, calls=PUT.format("spare"))
    report = project.json("ship")
    assert (report["build"]["ready"], report["build"]["compiled"]) == (3, 0)
    assert made.images(project) == [made.cubin("sm_90a")]
    assert sample.shipped(project, "kernels.kbundle") == {("spare", "sm_90a")}
    assert any("not launched: k.cubin (2 of 3)" in note for note in report["prune"]["notes"])


def test_parameters_choose_the_file_and_a_pattern_its_one_kernel(project):
    files = {f"c/put_{n}.cubin": made.one(f"put{n}", n) for n in (1, 2, 3)}
    calls = 'k["k"].specialize(STEP=2)(kbundle.empty(1, "int32"), grid=1, block=1)'
    report = made.write(project, files, SWEEP, calls=calls).json("ship")
    assert made.images(project) == [files["c/put_2.cubin"]]
    assert not any("not launched" in note for note in report["prune"]["notes"])


def test_a_file_for_a_wider_target_competes_with_those_for_a_narrower(project):
    targets = {1: "sm_90", 2: "sm_90a", 3: "sm_80"}
    files = {f"c/put_{n}.cubin": made.one("put", n, target) for n, target in targets.items()}
    made.write(project, files, SWEEP, targets="[80, 90]").run("build")
    built = {(step, target) for _, step, target in sample.shipped(project, BUILD)}
    assert built == {*targets.items(), (1, "sm_90a")}
    project.run("build", "--target", "sm_80")
    assert sample.shipped(project, BUILD) == {("k", 3, "sm_80")}


def test_a_glob_takes_each_listed_targets_files_and_notes_the_rest(project, double):
    files = {
        f"c/{target}/{name}.cubin": made.one(name, target=target)
        for target in ("sm_75", "sm_80", "sm_90")
        for name in ("a", "b")
    }
    table = 'source = "c/**/*.cubin"\nentry = "*"'
    made.write(project, files, table, targets="[80, 90, 100]", calls=None)
    project.edit("kbundle.toml", "entry", "keep = true\nentry")
    notes = " ".join(project.json("ship")["build"]["notes"])
    assert "no code for sm_100" in notes
    assert "c/sm_75/a.cubin" in notes
    double.reset([A100])
    kbundle.load(project / "kernels.kbundle")["b"](None, grid=1, block=1)
    assert double.launches[0].cubin == files["c/sm_80/b.cubin"]


@pytest.mark.parametrize("mode", ["none", "speed", "size"])
def test_a_fatbin_ships_just_the_cubin_for_the_target(project, mode):
    codes = [f"-gencode=arch=compute_{sm},code=[sm_{sm},compute_{sm}]" for sm in (80, 90)]
    packing = ["-Xfatbin=-compress-all", f"--compress-mode={mode}"] * (mode != "none")
    fatbin = made.nvcc("-fatbin", *codes, *packing)
    assert (made.cubin() in fatbin) == (mode == "none")
    table = 'source = "k.fatbin"\nentry = "spare"\nkeep = true'
    made.write(project, {"k.fatbin": fatbin}, table).run("ship")
    assert made.images(project) == [made.cubin()]


def test_tables_that_type_one_file_differently_share_its_module(project):
    table = """
        source = "k.cubin"
        entry = "spare"
        signature = { x = "*i32" }
        keep = true
        [kernels.tile]
        source = "k.cubin"
        entry = "ops::tile<float,4>"
        keep = true
    """
    report = made.write(project, {"k.cubin": made.cubin()}, table).json("ship")
    assert (report["prune"]["modules"], report["build"]["notes"]) == (1, [])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("k.cubin", made.ptx, "k.cubin is PTX, not a cubin. Rename it to end in .ptx"),
        ("k.fatbin", made.cubin, "k.fatbin is a cubin, not a fatbin"),
        ("k.ptx", made.cubin, "k.ptx is a cubin, not PTX"),
        ("k.cubin", lambda: b"", "k.cubin is empty"),
        ("k.cubin", lambda: b"version https://git-lfs.github.com", "git lfs pull"),
        ("k.cubin", lambda: made.cubin()[:-1], "it is truncated"),
        ("k.cubin", lambda: made.cubin()[:40], "it is truncated"),
        ("k.cubin", lambda: made.cubin()[:18] + b">\0" + made.cubin()[20:], "cuobjdump -xelf all"),
        ("k.so", lambda: Path(sys.executable).read_bytes(), "cuobjdump -xelf all"),
        ("k.bin", made.cubin, 'Set language = "cubin"'),
        (
            "k.cubin",
            lambda: made.cubin("sm_80"),
            "is for sm_80, and so for no listed target (sm_90)",
        ),
        ("k.cubin", lambda: made.nvcc("-cubin", "-arch=sm_90", "-rdc=true"), "relocatable"),
        ("k.cubin", made.one, "`spare` matches no kernel of k.cubin. It has put."),
        ("k.fatbin", lambda: made.nvcc("-fatbin", "-arch=compute_90"), "has no machine code"),
        ("k.fatbin", lambda: made.nvcc("-fatbin", "-arch=compute_90")[:-9], "it is truncated"),
        ("k.ptx", lambda: made.ptx()[:-40], "k.ptx is truncated"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_its_cause(project, name, content, words):
    made.write(project, {name: content()}, f'source = "{name}"\nentry = "spare"')
    error = project.fails("build", status=2)
    assert words in error
    assert "kbundle.toml: kernels.k." in error


def test_missing_and_ambiguous_files_are_refused(project):
    made.write(project, {f"c/put_{n}.cubin": made.one("put", n) for n in (1, 2)}, SWEEP)
    assert "there is no file c/put_3.cubin" in project.fails("build", status=2)
    project.edit("kbundle.toml", "{STEP}", "*")
    assert "c/put_1.cubin, c/put_2.cubin each have `put`" in project.fails("build", status=2)


@pytest.mark.parametrize("change", ["edit", "add", "targets"])
def test_gates_see_a_change_to_any_file(project, change, monkeypatch):
    monkeypatch.setattr("kbundle.compiler.ready_files._SETTLED_NS", 0)
    table = 'source = "c/*.cubin"\nentry = "*"'
    files = {"c/a.cubin": made.one("a"), "c/b.cubin": made.one("b")}
    made.write(project, files, table, calls=PUT.format("a")).run("ship")
    if change == "targets":
        project.edit("kbundle.toml", '"sm_90"', '"sm_90", "sm_100"')
    else:
        name = "b" if change == "edit" else "c"
        project.write({f"c/{name}.cubin": made.one(name, 2)})
    assert "is out of date" in project.fails("prune")
    assert "is out of date" in project.fails("check", "--fresh")


def test_diff_sees_a_constants_new_value(project):
    table = 'source = "k.cubin"\nentry = "plain"\nkeep = true'
    made.write(project, {"k.cubin": made.cubin()}, table).run("ship")
    (project / "kernels.kbundle").rename(project / "old.kbundle")
    other = made.nvcc("-cubin", "-arch=sm_90", source=made.SOURCE.replace("= 2", "= 3"))
    project.write({"k.cubin": other}).run("ship")
    assert len(project.json("diff", "old.kbundle", "kernels.kbundle")["recompiled"]) == 1


def test_a_folder_is_never_held_in_memory(project):
    image, count = made.one("put000") + bytes(1 << 20), 40
    files = {f"c/{n}.cubin": image.replace(b"put000", b"put%03d" % n) for n in range(count)}
    made.write(project, files, 'source = "c/*.cubin"\nentry = "*"')
    tracemalloc.start()
    try:
        assert project.json("build")["cubin_bytes"] == count * len(image)
        assert tracemalloc.get_traced_memory()[1] < count * len(image) / 2
    finally:
        tracemalloc.stop()


def test_jit_tunes_among_files_and_puts_back_what_they_wrote(project, double):
    files = {f"c/put_{n}.cubin": made.one(f"put{n}", n) for n in (1, 2, 3)}
    made.write(project, files, SWEEP.replace('signature = { x = "int*" }', ""))

    def play(launch):
        address = launch.integer(0)
        double.write(address, bytes([double.read(address, 1)[0] + 1]))
        return {"put1": 30, "put2": 10, "put3": 20}[launch.function]

    double.on_launch = play
    double.write((x := kbundle.empty(1, "int32")).address, bytes(4))
    kbundle.jit(project.folder, tune=True)["k"](x, grid=1, block=1)
    assert double.launches[-1].function == "put2"
    assert double.read(x.address, 1) == b"\1"
