import sys
import tracemalloc
from pathlib import Path

import pytest

import kbundle
from kbundle.binaries.cubin import Cubin
from kbundle.binaries.fatbin import cubins
from kbundle.compiler.ready.pieces import variables_of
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
    assert [member.sm for member in cubins(fatbin)] == [80, 90]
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


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("table", ['"k.fatbin"\nentry = "put"', '"*.fatbin"\nentry = "*"'])
def test_a_fatbin_may_have_one_name_twice_only_for_one_kernel(project, step, table):
    fatbin = made.fatbin(made.one()) + made.fatbin(made.one(step=step))
    files = {"k.fatbin": fatbin, "other.fatbin": made.fatbin(made.one("a"))}
    made.write(project, files, f"source = {table}")
    if step == 1:
        project.run("build")
        assert made.one() in made.images(project, BUILD)
    else:
        error = project.fails("build", status=2)
        assert "k.fatbin has 2 different kernels named `put` for sm_90" in error


def test_a_cubin_with_one_symbol_twice_is_refused(project):
    image = made.cubin().replace(b"spare", b"plain")
    made.write(project, {"k.cubin": image}, 'source = "k.cubin"\nentry = "plain"')
    assert "it has two kernels named plain" in project.fails("build", status=2)


@pytest.mark.parametrize("suffix", ["cubin", "ptx"])
@pytest.mark.parametrize(
    ("variable", "values", "builds"),
    [("const", (1, 1), True), ("const", (1, 2), False), ("global", (1, 1), False)],
)
def test_one_kernel_in_two_files_is_no_conflict_unless_its_data_is_another(
    project, suffix, variable, values, builds
):
    def file(sibling, value):
        text = f"""
            .version 8.0
            .target sm_90
            .address_size 64
            .visible .{variable} .align 4 .u32 data = {value};
            .visible .entry {sibling}() {{ ret; }}
            .visible .entry get(.param .u64 .ptr .global .align 4 out) {{
                .reg .b64 %a; .reg .b32 %v;
                ld.param.u64 %a, [out]; ld.{variable}.u32 %v, [data]; st.global.u32 [%a], %v;
                ret;
            }}
        """.encode()
        return text if suffix == "ptx" else made.ptxas(text, "sm_90")

    files = {f"c/{name}.{suffix}": file(name, n) for name, n in zip("ab", values, strict=True)}
    made.write(project, files, f'source = "c/*.{suffix}"\nentry = "*"')
    report = project.json("build")
    assert report["candidates"] == 3
    assert [item["kernel"] for item in report["failed"]] == ([] if builds else ["get"])
    if not builds:
        project.edit("kbundle.toml", 'entry = "*"', 'entry = "g*"')
        assert "each have `get` for sm_90, and those differ" in project.fails("build", status=2)


def test_a_glob_builds_without_the_kernels_that_it_cannot_use_and_never_picks_one(project, double):
    files = {f"c/put{n}.cubin": made.one(step=n) for n in (1, 2)} | {"c/a.cubin": made.one("a")}
    files["c/rdc.cubin"] = made.nvcc("-cubin", "-arch=sm_90", "-rdc=true")
    made.write(project, files, 'source = "c/*.cubin"\nentry = "[ap]*"', calls=PUT.format("put"))
    report = project.json("build")
    why = {item["kernel"]: item["message"] for item in report["failed"]}
    assert "c/put1.cubin, c/put2.cubin each have `put`" in why.pop("put")
    assert "c/rdc.cubin is relocatable" in why.pop("plain")
    assert (why, sample.shipped(project, BUILD)) == ({}, {("a", "sm_90")})
    assert project.json("build") == report
    assert "--strict forbids" in project.fails("build", "--strict")
    assert (
        "Run `kbundle build`, which shows what it rejects" in project.run("ship", status=1).output
    )
    with pytest.raises(kbundle.KernelMissingError, match="those differ"):
        kbundle.jit(project.folder)["put"](None, grid=1, block=1)
    with (project / "kbundle.toml").open("a") as recipe:
        recipe.write('[kernels.put]\nsource = "c/put2.cubin"\nentry = "put"')
    project.run("ship")
    assert made.images(project) == [files["c/put2.cubin"]]


def test_files_for_no_listed_target_never_stop_a_glob(project):
    other = made.one(target="sm_75")
    files = {
        "c/good.cubin": made.one(),
        "c/copy.cubin": made.one(),
        "c/relocatable.cubin": made.nvcc("-cubin", "-arch=sm_75", "-rdc=true"),
        "c/short.cubin": other[:-1],
        "c/misnamed.cubin": made.ptx("sm_100"),
        "c/short.fatbin": made.fatbin(other[:200], sm=75),
        "c/text.fatbin": made.nvcc("-fatbin", "-arch=compute_90"),
    }
    report = made.write(project, files, 'source = "c/*"\nentry = "*"\nlanguage = "cubin"').json(
        "build"
    )
    assert report["ready"] == 1
    assert report["notes"][0].endswith("c/relocatable.cubin, c/short.cubin and 2 more.")
    for content, words in ((made.one("b")[:-1], "it is truncated"), (b"", "is empty")):
        assert words in project.write({"c/b.cubin": content}).fails("build", status=2)


def test_relocatable_code_is_refused_only_if_it_is_wanted(project):
    files = {"c/a.cubin": made.one(), "c/b.cubin": made.nvcc("-cubin", "-arch=sm_90", "-rdc=true")}
    made.write(project, files, 'source = "c/*.cubin"\nentry = "p*t"').run("build")
    project.edit("kbundle.toml", "p*t", "plain")
    assert "c/b.cubin is relocatable" in project.fails("build", status=2)


def test_cutes_empty_constants_are_no_variables():
    source = """
        namespace cute { struct Tag {}; __device__ Tag _; __device__ int count; }
        __device__ bool flag;
        __global__ void k(void** x) { x[0] = &cute::_; cute::count = flag = true; }
    """
    cubin = Cubin(made.nvcc("-cubin", "-arch=sm_90", source=source))
    assert len(cubin.variables()) == 3
    assert {variable.name for variable in variables_of(cubin)} == {"cute::count", "flag"}


def test_no_note_or_error_grows_with_a_folders_paths(project):
    folder = "/".join(["d" * 200] * 8)
    files = {f"{folder}/old{n}.cubin": made.one(target="sm_75") for n in range(20)}
    two = made.cubin().replace(b"_ZN3ops", b"_ZN3o00")
    for n in range(20):
        renamed = two.replace(b"spare", b"spa%02d" % n).replace(b"plain", b"pla%02d" % n)
        files[f"{folder}/{n}.cubin"] = renamed.replace(b"3o00", b"3o%02d" % n)
    calls = "".join(PUT.format(f"spa{n:02}") for n in range(20))
    report = made.write(project, files, 'source = "**/*.cubin"\nentry = "*"', calls=calls).json(
        "ship"
    )
    messages = [*report["build"]["notes"], *report["prune"]["notes"]]
    for content in (made.fatbin(made.one())[:-1], b""):
        messages.append(project.write({f"{folder}/x.cubin": content}).fails("build", status=2))
    assert len(messages) == 5
    assert max(map(len, messages)) < 700
    assert "/x.cubin is empty" in messages[-1]


def test_a_name_of_thousands_of_characters_is_cut_but_not_in_json(project, double):
    name = "k" + "x" * 3000
    table = 'source = "c/*.cubin"\nentry = "*"\nargs = ["x", "y"]'
    made.write(project, {"c/a.cubin": made.one(name), "c/b.cubin": made.one("z")}, table)
    error = project.fails("build", status=2)
    assert len(error) < 1100
    assert "kbundle.toml: kernels.k.args" in error
    assert "List a name for each argument" in error
    assert name in project.json("build", status=2)["error"]
    project.edit("kbundle.toml", ', "y"', "")
    project.run("build")
    with pytest.raises(kbundle.ArgumentError, match="takes 1 arg") as raised:
        kbundle.load(project / BUILD)[name]()
    assert len(str(raised.value)) <= 1000
