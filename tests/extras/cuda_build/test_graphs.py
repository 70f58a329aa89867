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
        item |= HostCode(HostCode.from_json(item).entry, pickle.dumps(Mark())).to_json()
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
