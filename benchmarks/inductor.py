"""The first call of a Llama under torch.compile, served from a bundle and under stock Inductor.

The driver is the no-op double and torch is the dry run's, so no time is a GPU's. Stock Inductor
compiles in its own process and benchmarks nothing.
"""

import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.report import Row, at_most, duration, seconds
from benchmarks.served import answer

_RECIPE = """
name = "llama"
devices = ["h100"]
[capture]
untuned = "first"
[workloads.main]
run = ["python", "-m", "tests.extras.capture.transformer"]
"""
_PARTS = {
    "Dynamo": "Of that, Dynamo's tracing and guards",
    "backend": "AOTAutograd and Inductor",
    "kernels": "Getting and loading kernels, less Triton's compiler",
    "rest": "Imports, and the dry run's own work",
}


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "kbundle.toml").write_text(_RECIPE)

        def python(*words: str, cache: str) -> Any:
            return answer(
                folder,
                *words,
                TRITON_CACHE_DIR=str(folder / cache / "triton"),
                TORCHINDUCTOR_CACHE_DIR=str(folder / cache),
                TORCHINDUCTOR_COMPILE_THREADS="1",
                TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER="0",
            )

        python("-m", "kbundle", "ship", "--json", cache="ship")
        serving = "-m", "kbundle", "run", "llama.kbundle", "--on-miss", "error", "--"
        stock = python("-m", __name__, cache="stock")
        served, warm = (
            python(*serving, sys.executable, "-m", __name__, cache="served") for _ in range(2)
        )
    times = duration(stock["Triton"]), f"{served['Triton']:.3g} s"
    yield Row("Time in Triton's compiler, in the first call", *times, "", "0", not served["Triton"])
    yield at_most("The first call, with every cache cold", stock["all"], served["all"], None)
    for part, what in _PARTS.items():
        yield at_most(what, stock[part], served[part], None)
    yield at_most("The first call, served with torch's cache warm", stock["all"], warm["all"], None)


def measure() -> dict[str, float]:
    """Seconds in each part of the first call, less those in the parts that it calls."""
    from tests.extras.capture.scenarios import start
    from tests.runtime.probes import use_gpu

    start(zeros=True, imitate=True)
    use_gpu()
    import triton
    from torch._dynamo import convert_frame, output_graph
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    from tests.extras.capture.transformer import step

    spent: Any = Counter(Triton=0)
    under_way = ["rest"]

    def count(owner: Any, name: str, part: str) -> None:
        function = getattr(owner, name)

        def counted(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            under_way.append(part)
            try:
                return function(*args, **kwargs)
            finally:
                taken = time.perf_counter() - began
                spent[under_way.pop()] += taken
                spent[under_way[-1]] -= taken

        setattr(owner, name, counted)

    count(convert_frame, "_compile", "Dynamo")
    count(output_graph.OutputGraph, "call_user_compiler", "backend")
    count(CachingAutotuner, "_precompile_config", "kernels")
    count(CachingAutotuner, "_make_launchers", "kernels")
    # kbundle keeps Triton's own function under another name, and calls it on a miss.
    if compiling := sys.modules.get("kbundle.jits.triton.interception"):
        count(compiling, "_stock_compile", "Triton")
    else:
        count(triton, "compile", "Triton")
    CachingAutotuner.bench = lambda *args, **kwargs: 1.0
    spent["all"] = seconds(step)
    spent["rest"] += spent["all"]
    return dict(spent)


if __name__ == "__main__":
    print(json.dumps(measure()))
