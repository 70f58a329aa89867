import pytest

from kbundle.binaries.cubin import Cubin
from tests import sample
from tests.compiler.ready import made

pytestmark = made.needs_tools
BUILD = "kbundle-out/kernels.all.kbundle"
ALL = 'source = "k.ptx"\nentry = "*"'
BY_HAND = """
/* .entry commented_out() { */
.version 7.0
.target sm_50
.address_size 64
.global .u32 total;
.visible .entry count (.param .u64 p) {
    .reg .u32 %r; .reg .u64 %a;
    ld.param.u64 %a, [p]; atom.global.add.u32 %r, [total], 1; st.global.u32 [%a], %r; ret;
}
.entry idle { ret; }
"""


def test_ptx_is_assembled_for_each_target_with_no_nvcc_and_pruned(project, monkeypatch):
    calls = 'k["spare"](kbundle.empty(1, "int32"), grid=1, block=1)'
    made.write(project, {"k.ptx": made.ptx() + b"\0"}, ALL, targets="[80, 90]", calls=calls)
    monkeypatch.setenv("KBUNDLE_NVCC", "")
    assert project.json("ship")["build"]["candidates"] == 6
    found = sorted((str(c.target), c.kernels) for c in map(Cubin, made.images(project)))
    assert found == [("sm_80", ["spare"]), ("sm_90", ["spare"])]
    assert project.json("build")["compiled"] == 0
    project.write({"k.ptx": made.ptx() + b"// edited"})
    assert "k.ptx changed" in project.fails("prune")


def test_with_nvcc_the_code_is_that_of_ptxas(project):
    made.write(project, {"k.ptx": made.ptx()}, ALL + '\ncompiler = "nvcc"').run("build")
    (ours,), theirs = (
        map(Cubin, made.images(project, BUILD)),
        Cubin(made.ptxas(made.ptx(), "sm_90")),
    )
    assert list(map(ours.machine_code, theirs.kernels)) == list(
        map(theirs.machine_code, theirs.kernels)
    )


def test_ptx_for_a_debugger_ships_whole_and_says_so(project):
    table = 'source = "k.ptx"\nentry = "spare"\nkeep = true'
    made.write(project, {"k.ptx": made.nvcc("-ptx", "-G", "-arch=sm_80")}, table)
    assert "not launched: k.ptx (2 of 3)" in project.json("ship")["prune"]["notes"][-1]


def test_ptx_in_any_layout_is_read(project):
    made.write(project, {"k.ptx": BY_HAND}, ALL).run("build", "--strict")
    assert sample.shipped(project, BUILD) == {("count", "sm_90"), ("idle", "sm_90")}


def test_ptx_for_one_architecture_narrows_the_target(project):
    made.write(project, {"k.ptx": made.ptx("sm_90a")}, ALL, targets="[80, 90]")
    assert project.json("build")["notes"] == [
        "warning[target-without-code]: kernels.k has no code for sm_80."
    ]
    assert {target for _, target in sample.shipped(project, BUILD)} == {"sm_90a"}
    project.edit("kbundle.toml", "80, 90", "100")
    assert "is for sm_90a, and so for no listed target" in project.fails("build", status=2)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("ret;\n}", "nonsense;\n}", "k.ptx, line 8"),
        (".version 7.0", ".version 99.0", "Use a later NVRTC"),
    ],
)
def test_the_assemblers_message_names_the_users_file(project, old, new, words):
    made.write(project, {"k.ptx": BY_HAND.replace(old, new)}, ALL)
    assert words in project.json("build", status=1)["failed"][0]["message"]
