"""`inspect` and `why`, on the kept bundles and on made-up ones that need no compiler."""

from dataclasses import replace

import pytest
from rich.cells import cell_len

from kbundle.bundle.format import Capture, Origin
from kbundle.bundle.reader import Bundle
from kbundle.bundle.writer import Contents
from kbundle.model.builds import Artifact, Build
from kbundle.model.catalog import Exemptions, Family
from kbundle.model.code import Function, Module, Variant
from kbundle.model.definitions import Definitions
from kbundle.model.devices import BUILT_IN
from kbundle.model.rules import Rules
from kbundle.model.specializations import Constant, Passed, Specialization
from kbundle.model.targets import Target
from kbundle.model.uncaptured import Uncaptured
from tests.bundle.synthetic import encode
from tests.project import ROOT, Project

TARGETS = Target(80), Target(90, "a")
LONG = "gemm.Gemm<" + "cute::tuple<cute::C<128>,cute::C<64>>," * 12 + "void>"
WIDE = "数.核" + "函数" * 60
FUSED = [f"inductor.triton_red_fused_{'add_mul_' * 9}{n}_8dc28d72" for n in range(300)]
KERNELS = {
    "fla.ops.norm": "triton",
    "fla.ops.norm_backward": "triton",
    "fla.ops.Scan": "triton",
    "main.fla.ops.norm": "triton",
    WIDE: "triton",
    LONG: "cute",
    **dict.fromkeys(FUSED, "triton"),
}
NO_HOST_CODE = "it is host code that nvcc builds. To ship it, add `host_code = true` to [capture]."
KEPT = sorted((ROOT / "tests/formats").rglob("*.kbundle"))


def variant(kernel, jit, target):
    arguments = {"x": Passed("*fp16", 16), "LAYOUT": Constant("(128,64):" * 30)}
    made = Specialization(jit, target, Definitions("0" * 32), kernel, arguments)
    function = Function("k", (), "00", 16 * len(kernel), 32, local=8)
    reasons = (f"{'a-long-workload-' * 8} on h100",)
    return Variant(made.candidate, 0, target, function, 0, reasons, made, {})


def server():
    """Contents with something of every kind, and with names too long for a line."""
    h100, rejected = BUILT_IN["h100"], {"fla.ops.norm": Exemptions(frozenset({"a/b@sm_80"}))}
    graph = Build("inductor", "model.forward", "1", device=h100).giving("", graph=b"graph")
    library, launched = Artifact.of("library", b"library"), frozenset({LONG})
    builds = [
        *(replace(graph, device=card, inputs={"x": "y" * 60}) for card in BUILT_IN.values()),
        *(replace(graph, name=f"model.step{n}").failing(f"cause {n} " * 30) for n in range(9)),
        Build("nvcc", f"nvcc.{LONG}", "2", artifacts=(library,), kernels=7, launched=launched),
        Build("nvcc", "nvcc.failed", "3", cause="it could not be captured"),
    ]
    uncaptured = {Uncaptured("nvcc.sampling", NO_HOST_CODE), Uncaptured("nvcc.failed", "rspfile")}
    capture = Capture(
        skip=("liger.*",),
        host_code=True,
        targets=frozenset(TARGETS),
        devices=frozenset(BUILT_IN.values()),
        releases={"inductor": ("2.16.0",)},
        uncaptured=frozenset(uncaptured),
    )
    return Contents(
        name="server",
        pruned=True,
        origin=Origin({"triton": "3.9.0"}),
        families=[
            Family(Rules(name, ()), (), None, rejected.get(name, Exemptions()), 2, captured=True)
            for name in KERNELS
        ],
        variants=[variant(*item, target) for item in KERNELS.items() for target in TARGETS],
        modules=[Module(bytes(range(256)) * 40, 13, ())],
        kinds=["one"],
        capture=capture,
        builds=builds,
    )


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("inspect")).write({"app.kbundle": encode(server())})


def widest(text):
    return max(map(cell_len, text.splitlines()))


def unwrapped(text):
    return "".join(text.split())


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["inspect"], 0),
        (["inspect", "--all"], 0),
        (["inspect", "gemm"], 0),
        (["inspect", LONG + "x"], 2),
        (["why", LONG], 0),
        (["why", "nvcc.gemm"], 0),
        (["why", "核"], 0),
        (["why", "step3"], 0),
        (["why", "sampling"], 0),
        (["why", "gemm"], 2),
        (["why", "fused"], 2),
    ],
    ids=lambda value: " ".join(value)[:20] if isinstance(value, list) else None,
)
def test_no_line_passes_100_columns(app, command, status):
    assert widest(app.run(command[0], "app.kbundle", *command[1:], status=status).output) <= 100


@pytest.mark.parametrize("path", KEPT, ids=lambda path: "/".join(path.parts[-2:]))
def test_every_kept_bundle_is_summed_up_and_explained_within_100_columns(project, path):
    report = project.json("inspect", path)
    totals = report["summary"]["packages"]
    assert sum(total["candidates"] for total in totals) == len(report["candidates"])
    first = [*report["built"], *(build["name"] for build in report["builds"])][0]
    for words in (["inspect", path], ["inspect", path, "--all"], ["why", path, first]):
        assert widest(project.run(*words).stdout) <= 100


def test_the_summary_stays_short_and_names_devices_releases_and_packages(app):
    text = app.run("inspect", "app.kbundle").stdout
    lines = [line.split() for line in text.splitlines()]
    assert len(lines) < 60
    assert f"Devices{','.join(sorted(BUILT_IN))}" in unwrapped(text)
    assert "Releases torch 2.16.0, triton 3.9.0\n" in text
    assert ["Triton", "fla", "3", "6"] in (line[:4] for line in lines)
    assert ["torch.compile", "torch", "300", "600", str(len(BUILT_IN))] in (x[:5] for x in lines)
    assert "Skipped: liger.*" in text
    assert "and more, for 6 other causes" in text


def test_the_json_sums_up_by_jit_and_package(app):
    summary = app.json("inspect", "app.kbundle")["summary"]
    counts = {
        (row["jit"], row["package"]): [
            row[k] for k in ("kernels", "candidates", "graphs", "builds")
        ]
        for row in summary["packages"]
    }
    assert counts == {
        ("inductor", "torch"): [300, 600, len(BUILT_IN), 0],
        ("triton", "fla"): [3, 6, 0, 0],
        ("triton", "main"): [1, 2, 0, 0],
        ("triton", "数"): [1, 2, 0, 0],
        ("cute", "gemm"): [1, 2, 0, 0],
        ("nvcc", None): [7, 0, 0, 1],
    }
    assert (summary["devices"], summary["targets"]) == (sorted(BUILT_IN), ["sm_80", "sm_90a"])


def test_what_is_skipped_uncaptured_traced_or_rejected_is_listed_once(app):
    left = app.json("inspect", "app.kbundle")["summary"]["left_out"]
    assert [(item["kind"], item["name"]) for item in left] == [
        ("skipped", "liger.*"),
        ("uncaptured", "nvcc.failed"),
        ("uncaptured", "nvcc.sampling"),
        *(("traced", f"model.step{n}") for n in range(9)),
        ("rejected", "fla.ops.norm"),
    ]
    assert (left[1]["cause"], left[-1]["candidates"]) == ("rspfile", 1)


def test_a_bundle_without_host_code_says_that_every_graph_is_traced(project):
    text = project.run("inspect", ROOT / "tests/formats/v2/undecided/app.kbundle").stdout
    assert "Traced in production: every graph of torch.compile" in text
    assert "does not record which kernels its replay could not capture" in text


def test_details_show_only_the_matches_and_cut_no_name(app):
    text = app.run("inspect", "app.kbundle", "GEMM").stdout
    assert unwrapped(f"Kernel {LONG}: 2 candidates") in unwrapped(text)
    assert "fla" not in text
    everything = unwrapped(app.run("inspect", "app.kbundle", "--all").stdout)
    assert not [name for name in KERNELS if name not in everything]
    report = app.json("inspect", "app.kbundle", "scan")
    assert {item["kernel"] for item in report["candidates"]} == {"fla.ops.Scan"}


def test_the_page_covers_the_whole_bundle_whatever_name_is_given(app):
    app.run("inspect", "app.kbundle", "scan", "--html", "page.html")
    page = (app / "page.html").read_text()
    assert "<td>Not captured</td><td>nvcc.sampling</td>" in page
    assert FUSED[0] in page


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("backw", "fla.ops.norm_backward"),
        ("scan", "fla.ops.Scan"),
        ("fla.ops.norm", "fla.ops.norm"),
        ("_29_", FUSED[29]),
    ],
    ids=["the middle", "another case", "a whole name that others contain", "a generated name"],
)
def test_why_takes_any_part_of_a_name(app, part, name):
    assert app.json("why", "app.kbundle", part)["kernel"] == name


def test_why_lists_the_matches_of_an_ambiguous_part(app):
    lines = app.fails("why", "app.kbundle", "norm", status=2).split()
    assert [word for word in lines if "ops" in word] == [
        "fla.ops.norm",
        "fla.ops.norm_backward",
        "main.fla.ops.norm",
    ]
    assert "and 280 more" in app.fails("why", "app.kbundle", "fused", status=2)
    assert LONG in app.json("why", "app.kbundle", "Gemm<", status=2)["error"]


def test_why_explains_a_kernel_that_is_left_out(app):
    assert app.json("why", "app.kbundle", "sampling")["uncaptured"] == [NO_HOST_CODE]
    assert "`skip`" in app.fails("why", "app.kbundle", "liger.rope", status=2)


def test_a_bundle_keeps_its_uncaptured_kernels_and_tells_none_from_unrecorded():
    for recorded in (None, frozenset(), frozenset({Uncaptured("main.k", "it reads a file")})):
        contents = Contents("app", True, capture=Capture(uncaptured=recorded))
        assert Bundle(encode(contents)).capture.uncaptured == recorded


def test_a_portable_cause_has_no_absolute_path_address_or_compiler_log():
    cause = "/tmp/a1/k.cu(3): -I/opt/x, '/home/me/y.h', <f at 0x7f3a> and/or src/z.h.\nlog"
    assert Uncaptured("k", cause).portable().cause == (
        "<path>(3): -I<path>, '<path>', <f> and/or src/z.h."
    )
