"""With consent at both ends, production takes whole graphs from the bundle."""

import json
import os
import pickle
import re
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock

from kbundle.bundle.reader import Bundle
from kbundle.recording.artifacts import write_beside
from kbundle.recording.traces import Trace
from tests.extras.capture.program import Program
from tests.extras.cuda_build.test_programs import PROGRAMS, RUN, on_machine
from tests.project import ROOT

FORMULA = """
    import torch

    @torch.library.custom_op("own::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(lambda x: torch.empty_like(x))
    twice.register_autograd(lambda context, gradient: gradient * 2)
"""
TABLE = 'untuned = "first"\nhost_code = true'
HITS = {
    "trained": [1, 2],
    "dynamic": [1, 1],
    "normed": [1, 1],
    "custom": [0, 2],
    "unfinished": [0, 1],
    "traced": [0, 1],
}
"""Of AOTAutograd and of Inductor."""
TRACED = {
    "main.custom": "making it runs formula.<lambda>, which may read what no key covers",
    "main.traced": "torch's caches are off",
    "main.unfinished": "torch never saved it, which it does once the backward pass has run",
}
IN_CI = 'env = { CI = "true", CXX = "c++", OMP_NUM_THREADS = "2" }'
NO_COMPILER = {"CI": "", "CC": "/nonexistent/cc", "CXX": "/nonexistent/c++", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def app(shared_folder, tmp_path):
    files = {"main.py": (PROGRAMS / "graphs.py").read_bytes(), "formula.py": FORMULA}
    with FileLock(shared_folder / "graphs.lock"):
        if not (folder := shared_folder / "graphs").exists():
            shipped = Program(folder).capture(files, table=TABLE, workload=IN_CI)
            shipped.write({"report.json": json.dumps(shipped.json("ship"))})
    return Program(shutil.copytree(folder, tmp_path / "app"))


def served(app, *flags, words=(), prefix=(), **env):
    """The hits of each graph, and the cause that each warning gives."""
    _, done = on_machine(app, [*prefix, *RUN, *flags, "--", "python", "main.py", *words], **env)
    pattern = r"kbundle: warning\[graph-traced\]: (\S+) is traced afresh, since (.*)\."
    warned = re.findall(pattern, done.stderr)
    assert len(warned) == len(dict(warned)) == done.stderr.count("kbundle:")
    return json.loads((app / "made.json").read_text()), dict(warned)


def test_graphs_from_ci_hit_in_another_folder_on_one_core_with_no_compiler_at_other_sizes(app):
    listed = json.loads((app / "report.json").read_text())["check"]["traced"]
    expected = [f"{name} would be traced, since {cause}." for name, cause in TRACED.items()]
    assert [item["message"] for item in listed] == expected
    one_core = "taskset", "-c", str(min(os.sched_getaffinity(0)))
    found = served(app, "--host-code", words=["other"], prefix=one_core, **NO_COMPILER)
    assert found == (HITS, TRACED)


def test_a_shipped_graph_has_no_path_and_no_comment(app, shared_folder):
    bundle = Bundle(app / "app.kbundle")
    builds = [bundle.with_inputs(build) for build in bundle.builds if build.device]
    graphs = [bytes(item.data) for b in builds for item in b.artifacts]
    text = b"".join(graphs) + str([build.inputs for build in builds]).encode()
    assert b"def call(" in text
    for private in (shared_folder, sys.prefix, tempfile.gettempdir() + "/", "A private remark"):
        assert str(private).encode() not in text


def test_torchs_artifacts_supply_what_the_bundle_lacks_and_a_full_disk_is_named(app):
    app.edit("formula.py", "torch.empty_like(x)", "x.new_empty(x.shape)")
    flags = "--host-code", "--on-miss", "compile"
    hits, causes = served(app, *flags, words=["save", "full"])
    assert hits["custom"][0] == 0
    assert causes["main.custom"].startswith("the fake function of own::twice differs")
    assert causes["main.trained"].endswith("cannot take its code (No space left on device)")
    assert served(app, *flags, words=["load"])[0]["custom"] == [1, 2]


def test_check_launches_as_production_does_and_still_knows_what_a_launch_writes(program):
    main = """
        import torch
        from kbundle import DryRunError
        from torch._inductor.runtime.triton_heuristics import StaticTritonCompileResult as Static

        made, make = [], Static.__init__
        Static.__init__ = lambda *args: made.append(1) or make(*args)
        x, y = torch.ones(2, device="cuda"), torch.ones(2, device="cuda")
        torch.compile(lambda x, y: y.copy_(x.sin()))(x, y)
        try:
            y.tolist()
        except DryRunError:
            open("seen", "w").write(f"{len(made)} {x.tolist()}")
    """
    keys = 'writes = ["seen"]\ntolerate = ["readback"]'
    program.capture({"main.py": main}, table='untuned = "first"', workload=keys)
    assert program.write({"seen": ""}).json("ship")["check"]["launches"] == 1
    assert (program / "seen").read_text() == "1 [1.0, 1.0]"


def test_a_program_under_torchs_precompile_is_served_cold_and_warm(program):
    main = """
        import torch
        from torch._dynamo.utils import counters

        torch.compile(lambda x: x.cos())(torch.ones(64, device="cuda"))
        print("traced", counters["stats"]["unique_graphs"], file=__import__("sys").stderr)
        torch._dynamo.precompile_context.PrecompileContext.save_to_dynamo_cache()
    """
    variables = {"TORCH_CACHING_PRECOMPILE": "1"}
    workload = 'env = { TORCH_CACHING_PRECOMPILE = "1" }'
    program.capture({"main.py": main}, table="host_code = true", workload=workload).json("ship")
    variables["TORCHINDUCTOR_CACHE_DIR"] = str(program / "cache")
    command = [*RUN, "--host-code", "--", "python", "main.py"]
    (cold, first), (warm, second) = (on_machine(program, command, **variables) for _ in range(2))
    assert ("traced 1" in first.stderr, "traced 0" in second.stderr) == (True, True)
    assert warm == cold != []


def test_no_graph_is_given_a_made_up_value_even_under_zeros(program):
    main = """
        import torch

        made_up = torch.empty(64, device="cuda")
        constant = torch._dynamo.assume_constant_result(lambda: made_up.sum().item())
        torch.compile(lambda x: x + constant())(torch.ones(64, device="cuda"))
    """
    program.capture({"main.py": main}, table="host_code = true", workload='readback = "zeros"')
    assert "a value that it made up" in program.fails("ship")


def test_a_dynamic_graph_is_served_as_it_was_traced_for_the_nearest_size(program):
    main = """
        import sys, torch
        from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
        from torch._inductor.codecache import FxGraphCache

        for size in sys.argv[1:] or (48, 1 << 24):
            torch._dynamo.reset()
            FxGraphCache.clear()
            AOTAutogradCache.clear()
            torch.compile(lambda x: x.sin(), dynamic=True)(torch.empty(int(size), device="cuda"))
    """
    program.capture({"main.py": main}, table=TABLE).json("ship")
    run = *RUN, "--host-code", "--", "python", "main.py"
    small, large = (on_machine(program, [*run, size])[0] for size in ("50", "9000000"))
    assert len({launch.code for launch in small + large}) == 2


def test_the_graph_in_a_version_3_bundle_is_traced_with_one_warning_to_ship_again(program):
    main = """
        import torch
        from torch._dynamo.utils import counters

        shapes = (2048, 2047), (2047, 2048)
        for function in (torch.mm, torch.matmul):
            torch.compile(function)(*(torch.ones(shape, device="cuda").half() for shape in shapes))
        open("made.json", "w").write(str(counters["inductor"]["fxgraph_cache_miss"]))
    """
    old = (ROOT / "tests/formats/v3/hosted/app.kbundle").read_bytes()
    misses, causes = served(program.write({"main.py": main, "app.kbundle": old}), "--host-code")
    assert misses > 0
    assert [cause.endswith("Run `kbundle ship` again") for cause in causes.values()] == [True]


def test_a_change_that_no_input_covers_fails_check_and_ships_neither_trace(program):
    main = """
        import torch
        from torch._inductor.lowering import aten, lowerings

        lowerings[aten.erf.default] = lowerings[aten.sin.default]
        torch.compile(lambda x: x.erf())(torch.ones(64, device="cuda"))
    """
    program.capture({"main.py": main}, table=TABLE).json("replay")
    program.json("prune")
    program.edit("main.py", "aten.sin", "aten.cos")
    (changed,) = program.json("check", "--host-code", status=1)["changed"]
    assert "tracing gives other code from the same inputs" in changed["message"]
    program.json("replay", "--", "python", "main.py")
    assert "so neither was shipped" in " ".join(program.run("prune").output.split())


class Mark:
    def __reduce__(self):
        return open, ("mark", "w")


def test_without_consent_no_command_unpickles_a_graph(app, monkeypatch):
    monkeypatch.chdir(app.folder)
    shutil.copy("app.kbundle", "old.kbundle")
    (path,) = Path("kbundle-out/traces").glob("*.json")
    trace = json.loads(path.read_text())
    builds = [
        build.giving(build.code, graph=pickle.dumps(Mark())) if build.variant else build
        for build in Trace.read(path).capture.whole_builds(path)
        if build.name != "main.trained"
    ]
    own = {"builds": [replace(b, inputs={}).to_json() for b in builds]}
    trace["captured"] |= own | {"artifacts": write_beside(path, builds)}
    path.write_text(json.dumps(trace))
    app.json("prune")
    assert "main.dynamic" in app.run("inspect", "app.kbundle", "--all").stdout
    app.json("verify", "app.kbundle")
    assert "main.trained" in app.run("diff", "old.kbundle", "app.kbundle").stdout
    app.json("extract", "app.kbundle", "cubins")
    assert {item["kernel"] for item in app.json("check")["traced"]} == {"main.trained", *TRACED}
    hits, causes = served(app)
    assert hits == {name: [0, 0] for name in HITS}
    assert ["is left unused" in cause for cause in causes.values()] == [True]
    assert not Path("mark").exists()
    served(app, "--host-code")
    assert Path("mark").exists()
