"""A compiled model is served what stock Inductor would launch: code, geometry and arguments."""

import inspect
from pathlib import Path

import pytest

from kbundle.jits.inductor.sources import source_lines
from tests.extras.capture.calls import load
from tests.extras.capture.program import Program
from tests.extras.capture.scenarios import needs_cuda_build
from tests.extras.cuda_build.strict_launches import Address

HERE = Path(__file__).parent
STOCK = {
    # Workers would have no stand-in libraries.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def shipped(folder, name):
    files = {"main.py": (HERE / name).read_bytes()}
    program = Program(folder).capture(files, table='untuned = "first"')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
        assert not program.json("ship")["check"]["approximate"]
    return program


def cache(folder):
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder)}


@needs_cuda_build
def test_every_feature_with_torchs_cache_cold_or_warm(tmp_path):
    program = shipped(tmp_path / "app", "compiled.py")
    stock = program.stock(**STOCK, **cache(tmp_path / "stock"))
    served = program.served(**cache(tmp_path / "served"))
    assert {"negate", "double"} < set(stock.names())
    assert any("backward" in name for name in stock.names())
    assert served.launches == stock.launches
    assert "double" in stock.result[0]
    assert served.result == ([], 0)

    # Inductor's own record of a winner must not outrank the bundle's choice.
    for choice in (tmp_path / "stock").rglob("*.best_config"):
        choice.unlink()
    assert program.stock("--last", **STOCK, **cache(tmp_path / "stock")).launches != stock.launches
    warm = program.served(**STOCK, **cache(tmp_path / "stock"))
    assert warm.launches == stock.launches
    assert warm.result == ([], 5)

    traces = list(program.folder.rglob("*.json"))
    assert any("inductor.triton_" in path.read_text() for path in traces)
    assert not any("compile_tasks" in path.read_text() for path in traces)


@needs_cuda_build
def test_a_transformer(tmp_path):
    program = shipped(tmp_path / "app", "transformer.py")
    stock = program.stock(**STOCK, **cache(tmp_path / "stock"))
    served = program.served(**cache(tmp_path / "served"))
    assert any("cudnn_attention" in name for name in stock.names())
    assert served.launches == stock.launches


SMALL = """
    import sys
    import torch
    from torch._dynamo.utils import counters
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    timed = []
    CachingAutotuner.bench = lambda self, launcher, *args: timed.append(launcher.config.kwargs) or 1
    if "load" in sys.argv:
        torch.compiler.load_cache_artifacts(open("artifacts", "rb").read())
    x = torch.ones(1024, 4096, device="cuda")
    torch.compile(lambda x: x.cos() if "other" in sys.argv else x.sum(-1))(x)
    if "save" in sys.argv:
        open("artifacts", "wb").write(torch.compiler.save_cache_artifacts()[0])
    result = [config["R0_BLOCK"] for config in timed], counters["inductor"]["fxgraph_cache_hit"]
"""


@needs_cuda_build
def test_an_untuned_reduction_races_shipped_code_and_takes_torchs_artifacts(program, tmp_path):
    program.capture({"main.py": SMALL}).json("ship")
    saving = program.served("save", **cache(tmp_path / "one"))
    loading = program.served("load", **cache(tmp_path / "two"))
    (whole, half), hits = saving.result
    assert (half, hits) == (whole // 2, 0)
    assert loading.result == ([whole, half], 1)
    assert loading.launches == saving.launches
    missed = program.served("other", status=1, **cache(tmp_path / "two")).stderr.splitlines()
    assert "KernelMissingError: app.kbundle has no inductor.triton_poi_fused_cos" in "".join(
        line.replace(f"{program.folder}/", "") for line in missed
    )
    (miss,) = program.json("check", "--", "python", "main.py", "other", status=1)["misses"]
    assert (miss["file"], miss["line"]) == ("main.py", 11)


TUNED = """
    import torch
    import triton
    import triton.language as tl
    from kbundle.providers.captured.activation import install

    from kbundle.providers.captured.answers import Mode

    class Tuner:
        skips = code = lacks = expect = saw_graph = staticmethod(lambda *_: None)
        put, decided, mode = skips, "", Mode.OFF

        def narrow(self, race):
            for config in range(len(race.configs)):
                with race.trial(config) as launch:
                    launch()
            race.finish(1)
            return [1], None

    install("triton", Tuner())
    install("inductor", Tuner())

    configs = [triton.Config({}, num_warps=n) for n in (1, 2)]

    @triton.autotune(configs, [], reset_to_zero=["total"], restore_value=["kept"])
    @triton.jit
    def count(total, kept):
        tl.atomic_add(total, 1)
        tl.atomic_add(kept, 1)

    @torch.compile
    def counted(total, kept):
        count[(1,)](total, kept)

    total, kept = torch.ones(1, device="cuda"), torch.ones(1, device="cuda")
    counted(total, kept)
    result = total.item()
"""


@needs_cuda_build
def test_trials_run_on_copies_and_the_winner_on_zeroed_arguments(program, tmp_path):
    run = program.capture({"main.py": TUNED}).stock(**cache(tmp_path / "torch"))
    counts = [launch for launch in run.launches if launch.name == "count"]
    assert [launch.block[0] for launch in counts] == [32, 64, 64]
    kept = Address(device=0, tensor=1, size=4, offset=0)
    assert [[kept] in launch.arguments for launch in counts] == [False, False, True]
    assert run.result == 0


@needs_cuda_build
def test_a_choice_by_timing_that_is_no_decision_is_refused(program):
    source = """
        import torch
        x = torch.ones(64, 64, device="cuda")
        torch.compile(lambda x: x @ x, options={"triton.multi_kernel": 1})(x)
    """
    error = program.capture({"main.py": source}).fails("replay")
    assert "`triton.multi_kernel`" in error
    assert "--on-device" in error


@pytest.mark.parametrize(
    "rest",
    [
        "    pass\n",
        "    a = 1\n\n    b = 2\n\n\n# Next.\nc = 3\n",
        "    a = 1\n# Still.\n    b = 2\n",
        "    a = 1\n    # Last.\nc = 3\n",
        "    a = (\nx)\n    b = 2\n",
        "    a = '''\nx'''\n    b = 2\n",
        "    a = 1 + \\\nx\n    b = 2\n",
        "    a = 1\n    \n@print\ndef other(): pass\n",
    ],
)
def test_a_generated_kernels_text_ends_where_inspect_says(tmp_path, rest):
    text = f"@(lambda f: f)\ndef kernel(x):\n{rest}"
    module = load(tmp_path / "a.py", text, "torch._inductor.runtime.compile_tasks.a")
    assert source_lines(module.kernel) == inspect.getsourcelines(module.kernel)
