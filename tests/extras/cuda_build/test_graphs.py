"""With consent at both ends, production takes whole graphs from the bundle."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from kbundle.model.host_code import HostCode
from tests.extras.capture.program import Program
from tests.extras.cuda_build.test_programs import PROGRAMS, RUN, on_machine

FORMULA = """
    import torch

    @torch.library.custom_op("own::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(lambda x: torch.empty_like(x))
    twice.register_autograd(lambda context, gradient: gradient * 2)
"""
HITS = {"trained": [1, 2], "dynamic": [1, 1], "custom": [1, 2], "traced": [0, 1]}
"""Of AOTAutograd and of Inductor."""


@pytest.fixture
def app(shared_folder, tmp_path):
    files = {"main.py": (PROGRAMS / "graphs.py").read_bytes(), "formula.py": FORMULA}
    with FileLock(shared_folder / "graphs.lock"):
        if not (folder := shared_folder / "graphs").exists():
            shipped = Program(folder).capture(files, table='untuned = "first"\nhost_code = true')
            shipped.write({"report.json": json.dumps(shipped.json("ship"))})
    return Program(shutil.copytree(folder, tmp_path / "app"))


def served(app, *flags, words=(), **env):
    """The hits of each graph, and the warnings."""
    _, printed = on_machine(app, [*RUN, *flags, "--", "python", "main.py", *words], **env)
    warned = [line for line in printed.splitlines() if "kbundle:" in line]
    return json.loads((app / "made.json").read_text()), warned


def test_graphs_hit_at_any_size_until_an_operators_file_is_edited(app):
    (listed,) = json.loads((app / "report.json").read_text())["check"]["traced"]
    assert listed["message"] == "main.traced would be traced, since torch's caches are off."
    hits, (warning,) = served(app, "--host-code", words=["other"])
    assert (hits, "main.traced is traced afresh" in warning) == (HITS, True)
    app.edit("formula.py", "gradient * 2", "2 * gradient")
    hits, (warning,) = served(app, "--host-code", "--on-miss", "compile")
    assert (hits["custom"][0], "main.custom is traced afresh" in warning) == (0, True)


def test_torchs_artifacts_supply_the_graph_that_the_bundle_lacks(app):
    app.edit("formula.py", "gradient * 2", "2 * gradient")
    flags = "--host-code", "--on-miss", "compile"
    assert served(app, *flags, words=["save"])[0]["custom"][0] == 0
    assert served(app, *flags, words=["load"])[0] == HITS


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
    assert ("traced 1" in first, "traced 0" in second) == (True, True)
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


REACHED = {
    "kernels.py": """
        import triton
        import triton.language as tl

        @triton.jit
        def scale(x, y, FACTOR: tl.constexpr):
            tl.store(y, tl.load(x) * FACTOR + 1)
    """,
    "main.py": """
        import json, os, sys
        import torch
        import kernels
        from torch._dynamo.utils import counters
        from torch._inductor.decomposition import register_decomposition

        FACTOR = int(os.environ.get("FACTOR", 2))
        library = torch.library.Library("own", "FRAGMENT")
        library.define("composite(Tensor x) -> Tensor")
        library.impl("composite", lambda x: x * 3, "CompositeImplicitAutograd")
        if "DECOMPOSE" in os.environ:
            register_decomposition(torch.ops.aten.erfinv)(lambda x: x * 5)

        @torch.library.triton_op("own::scaled", mutates_args=())
        def scaled(x: torch.Tensor) -> torch.Tensor:
            torch.library.wrap_triton(kernels.scale)[(1,)](x, y := torch.empty_like(x), FACTOR)
            return y

        def wrapped(x):
            return scaled(x)

        def composite(x):
            return torch.ops.own.composite(x)

        def plain(x):
            return x.erfinv()

        made = {}
        for function in (wrapped, composite, plain):
            counters.clear()
            torch.compile(function)(torch.ones(4, device="cuda"))
            made[function.__name__] = counters["aot_autograd"]["autograd_cache_hit"]
        json.dump(made, open("made.json", "w"))
    """,
}


def test_a_graph_is_traced_again_once_anything_that_its_operators_reach_has_changed(program):
    def hits(**env):
        made, _ = served(program, "--host-code", "--on-miss", "compile", **env)
        return [name for name, hit in made.items() if hit]

    program.capture(REACHED, table='untuned = "first"\nhost_code = true')
    (listed,) = program.json("ship")["check"]["traced"]
    assert "own::composite is composite" in listed["message"]
    assert hits() == ["wrapped", "plain"]
    assert hits(FACTOR="3") == ["plain"]
    assert hits(DECOMPOSE="1") == []
    program.edit("kernels.py", "+ 1", "+ 2")
    assert hits() == ["plain"]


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
    program.capture({"main.py": main}, table='untuned = "first"\nhost_code = true').json("ship")
    run = *RUN, "--host-code", "--", "python", "main.py"
    small, large = (on_machine(program, [*run, size])[0] for size in ("50", "9000000"))
    assert len({launch.code for launch in small + large}) == 2


class Mark:
    def __reduce__(self):
        return open, ("mark", "w")


def test_without_consent_no_command_unpickles_a_graph(app, monkeypatch):
    monkeypatch.chdir(app.folder)
    shutil.copy("app.kbundle", "old.kbundle")
    (path,) = Path("kbundle-out/traces").iterdir()
    trace = json.loads(path.read_text())
    *kept, dropped = sorted(trace["captured"]["host_code"], key=lambda item: item["name"])
    kept = [item for item in kept if item["name"] != dropped["name"]]
    for item in (item for item in kept if item["variant"]):
        item |= HostCode(HostCode.from_json(item).entry, b"[]\n" + pickle.dumps(Mark())).to_json()
    path.write_text(json.dumps(trace | {"captured": trace["captured"] | {"host_code": kept}}))
    app.json("prune")
    assert "main.dynamic" in app.run("inspect", "app.kbundle").stdout
    assert app.json("verify", "app.kbundle")["host_code_bytes"]
    (change,) = app.json("diff", "old.kbundle", "app.kbundle")["host_code"]
    assert (change["name"], change["new"]) == ("main.trained", None)
    app.json("extract", "app.kbundle", "cubins")
    assert {item["kernel"] for item in app.json("check")["traced"]} == {
        "main.trained",
        "main.traced",
    }
    hits, (warning,) = served(app)
    assert (hits, "is left unused" in warning) == ({name: [0, 0] for name in HITS}, True)
    assert not Path("mark").exists()
    app.json("check", "--host-code")
    assert Path("mark").exists()
