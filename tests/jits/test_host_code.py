"""Host code, shortcuts and decisions through every stage, on the toy JIT."""

import base64
import json
import shutil
from dataclasses import replace

import pytest
import zstandard
from filelock import FileLock

from tests import double
from tests.formats.test_formats import V3, V4
from tests.jits.conftest import App, release_of

HOSTED = """
    BLOCK, UNSEEN = int(os.environ.get("BLOCK", 32)), os.environ.get("UNSEEN", "")

    def step(block):
        return f"fill(X, 64, BLOCK={block}) # {UNSEEN}"

    def clear(size):
        print("traced", file=sys.stderr)
        return TEXT.replace("fill", "clear")

    toy.plan(step, block=BLOCK)(fill=fill, X=X)
    toy.generate(clear, 16)(X)
"""
TRACED = "warning[graph-traced]: toy.step is traced afresh"
CONSENT = ["--host-code"]


@pytest.fixture
def hosted(site, shared_folder, tmp_path):
    with FileLock(shared_folder / "hosted.lock"):
        if not (folder := shared_folder / "hosted").exists():
            app = App(folder, site).program(HOSTED, "host_code = true")
            app.write({"report.json": json.dumps(app.json("ship"))})
    return App(shutil.copytree(folder, tmp_path / "app"), site)


def warnings(printed):
    return [line.partition("kbundle: ")[2] for line in printed.splitlines() if "kbundle: " in line]


def test_with_consent_nothing_is_traced_and_no_compiler_is_needed(hosted):
    report = json.loads((hosted / "report.json").read_text())["check"]
    assert (report["traced"], report["notes"], report["launches"]) == ([], [], 2)
    launches, printed = hosted.served(flags=CONSENT, PATH="/nonexistent", KBUNDLE_MISS_LOG="log")
    assert not (hosted / "log").exists()
    assert ([launch[1:] for launch in launches], printed) == ([[32, 64], [16, 64]], "")


def test_without_consent_host_code_is_made_afresh_and_a_launcher_is_a_miss(hosted):
    printed = hosted.served(status=1)
    (warning,) = warnings(printed)
    assert "toy.step is traced afresh, since the host code in" in warning
    assert "has Toy kernels, which need its host code.\nIf you trust the bundle" in printed
    report = hosted.json("check")
    assert (report["traced"], report["notes"]) == ([], [])


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"BLOCK": "64"}, "the option block differs (shipped 32, now 64)"),
        ({"RANK": "3"}, "the rank differs (shipped 0, now 3)"),
    ],
)
def test_a_miss_names_the_input_that_differs(hosted, change, difference):
    _, printed = hosted.served(on_miss="compile", flags=CONSENT, **change)
    assert warnings(printed)[0] == f"{TRACED}, since {difference}."
    assert sum(difference in warning for warning in warnings(printed)) == 1


def test_an_edit_is_named_by_the_warning_check_diff_and_why(hosted):
    shutil.copy(hosted / "app.kbundle", hosted / "old.kbundle")
    hosted.edit("main.py", "# {UNSEEN}", "#  {UNSEEN}")
    cause = "since the source of step differs."
    assert warnings(hosted.served(flags=CONSENT)[1]) == [f"{TRACED}, {cause}"]
    report = hosted.json("check", *CONSENT)
    assert [item["message"] for item in report["traced"]] == [f"toy.step would be traced, {cause}"]
    assert "main fails without cc" in report["notes"][0]

    hosted.edit("main.py", "+ BLOCK", "- BLOCK")
    hosted.run("replay", "--", "env", "RANK=1", "python", "main.py")
    hosted.json("ship")
    changes = hosted.json("diff", "old.kbundle", "app.kbundle")["inputs"]
    assert {"name": "toy.step", "difference": "the source of step differs"} in changes
    assert {"name": "toy.fill", "difference": "its text differs"} in changes
    first, second = hosted.json("why", "app.kbundle", "step")["builds"]
    assert (first["artifacts"], first["difference"]) == (["graph"], "")
    assert second["difference"] in {f"the rank differs (above {n}, here {1 - n})" for n in (0, 1)}
    assert second["difference"] in hosted.run("why", "app.kbundle", "step").stdout


def test_another_card_release_or_processor_and_damage_are_each_named(hosted):
    h200 = replace(double.H100, name="NVIDIA H200")
    (warning,) = warnings(hosted.served(flags=CONSENT, gpu=h200)[1])
    assert "the card differs (shipped NVIDIA H100 80GB HBM3 (132 SMs), now NVIDIA H200" in warning

    hosted.write({"sitecustomize.py": "import platform; platform.machine = lambda: 'riscv64'"})
    assert "now riscv64" in hosted.json("doctor", "app.kbundle", status=1)["error"]
    assert "the processor differs" in hosted.served(flags=CONSENT)[1]
    (hosted / "sitecustomize.py").unlink()

    hosted.write(release_of("toy", "1.1"))
    printed = hosted.served(on_miss="compile", flags=CONSENT)[1]
    assert "compiled by Toy 1.0, and this is Toy 1.1" in warnings(printed)[0]
    shutil.rmtree(hosted / "toy_jit-1.1.dist-info")

    data = (hosted / "app.kbundle").read_bytes()
    hosted.write({"app.kbundle": data.replace(b"fill(X, 64", b"fill(X, 65")})
    printed = hosted.served(on_miss="compile", flags=CONSENT)[1]
    assert "toy.step is traced afresh, since" in warnings(printed)[0]
    assert "is damaged" in warnings(printed)[0]


@pytest.mark.parametrize("flags", [[], CONSENT])
def test_check_fails_where_tracing_disagrees_with_the_bundle(hosted, flags):
    (changed,) = hosted.json("check", *flags, status=1, UNSEEN="other")["changed"]
    assert "toy.step cannot be trusted: tracing gives other code" in changed["message"]


def test_two_traces_that_disagree_under_one_key_ship_neither(hosted):
    hosted.run("replay", "--", "env", "UNSEEN=old", "python", "main.py")
    conflict = "since two traces made different code from the same inputs"
    assert f"Production will trace toy.step, {conflict}" in hosted.json("prune")["notes"][0]
    printed = hosted.served(flags=CONSENT)[1]
    assert conflict in warnings(printed)[0]
    assert ("planned" in printed, "traced\n" in printed) == (True, False)


def test_what_cannot_ship_is_named_with_its_cause(app):
    body = "def step():\n    return 'open(sys.executable); fill(X, 64, BLOCK=32)'\n"
    app.program(f"{body}toy.plan(step)(fill=fill, X=X, sys=sys)", "host_code = true")
    report = app.json("ship")
    assert report["prune"]["notes"] == [
        "warning[graph-not-shipped]: Production will trace toy.step, since it reads a file."
    ]
    assert app.json("why", "app.kbundle", "toy.step")["builds"][0]["cause"] == "it reads a file"


def test_a_trace_has_digests_and_travels_with_the_file_beside_it(hosted):
    traces, before = hosted / "kbundle-out/traces", (hosted / "app.kbundle").read_bytes()
    (trace,), (beside,) = traces.glob("*.json"), traces.glob("*.artifacts")
    assert "fill(X" not in trace.read_text()
    shutil.move(traces, hosted / "brought")
    hosted.json("prune", "--trace", "brought")
    assert (hosted / "app.kbundle").read_bytes() == before
    (hosted / "brought" / beside.name).unlink()
    assert "which is not beside it" in hosted.json("prune", "--trace", "brought", status=1)["error"]

    for unseen in "ab":
        hosted.json("replay", UNSEEN=unseen)
    assert sorted(path.suffix for path in traces.iterdir()) == [".artifacts", ".json"]


def test_a_trace_whose_host_code_would_fill_memory_is_refused_unread(app):
    trace = json.loads((V3 / "hosted/trace.json").read_text())
    entries = trace["captured"]["host_code"]
    frame = base64.b64encode(zstandard.compress(bytes(1 << 26), 1)).decode()
    entries[:] = [entries[0] | {"data": frame}] * 128
    app.program("").write({"trace.json": json.dumps(trace)})
    error = app.json("prune", "--trace", "trace.json", status=1)["error"]
    assert "its host code has 8,589,934,592 bytes, and the limit is" in error


def test_a_decision_takes_its_default_until_it_is_tuned_and_is_never_timed_in_production(app):
    body = """
        def clock(pads):
            print("timed", file=sys.stderr)
            return 1.0 if pads else 2.0

        fill(X, 64, BLOCK=64 if toy.pads(100, clock) else 32)
    """
    (untuned,) = app.program(body).json("ship")["prune"]["untuned"]
    assert (untuned["kernel"], app.served()[0][0][1]) == ("toy.padding", 32)
    app.json("tune", gpus=[double.H100])
    assert "is not the one in tuning.json" in app.json("check", status=1)["changed"][0]["message"]
    app.json("ship", "--require-tuned")
    assert app.served() == (app.stock(), "")


def test_the_files_of_version_4_still_serve_and_prune(app):
    shutil.copytree(V4, app.folder, dirs_exist_ok=True)
    served = app.served(flags=CONSENT)
    assert ([block for _, block, _ in served[0]], served[1]) == ([32, 16], "")
    app.json("prune", "--trace", "main.h100.json", "--trace", "misses.jsonl")
    assert len(app.served("more", flags=CONSENT)[0]) == 3


def test_the_release_of_a_jit_that_writes_kernels_is_named_by_a_miss_doctor_and_diff(app):
    body = """
        from importlib.metadata import version
        name = "framed" + version("frame-jit")[-1]
        toy.Kernel(name, TEXT.replace("fill", name))(X, 64, BLOCK=32)
    """
    app.program(body).write(release_of("frame", "1.6")).json("ship")
    shutil.copy(app / "app.kbundle", app / "old.kbundle")
    app.edit("frame_jit-1.6.dist-info/METADATA", "1.6", "1.5")
    difference = "the release of Frame differs (shipped 1.6, now 1.5)"
    assert difference in app.served(status=1)
    assert difference in app.json("doctor", "app.kbundle", status=1, gpus=[double.H100])["error"]
    app.json("ship")
    changed = app.json("diff", "old.kbundle", "app.kbundle")["toolchain"]
    assert changed == {"frame-jit": ["1.6", "1.5"]}
