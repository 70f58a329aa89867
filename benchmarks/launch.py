"""The host's cost of a launch. The driver is the no-op double, so no time is a GPU's."""

import ctypes
import itertools
import json
import os
import random
import timeit
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import kbundle
from benchmarks.report import Row, at_most, best_of, faster, seconds
from benchmarks.workspace import RMSNORM, Workspace, workspace
from kbundle.bundle.reader import Bundle
from kbundle.model.devices import find_device
from kbundle.model.targets import Target
from kbundle.tuning.records import Result, Timing, update_results
from tests import double

_CALLS = 20_000
_SHAPES = 100_000
_WARMED = 16_384
_TUNE_BY = ("cdiv(rows, 256)", "pow2(cols)")
_FIRST_LAUNCH = """
import kbundle
x = kbundle.empty((8, 1024), "float16")
kbundle.load("bench.kbundle")["rmsnorm"](x, x[0], x, 8, 1024, 1e-5)
"""
_COMPILE = """
from pathlib import Path
from benchmarks.plain_nvrtc import compile_one
compile_one(Path("norm.cu"), "rmsnorm<__half, 256, 4>", "sm_90")
"""


def run() -> Iterator[Row]:
    with workspace() as space:
        space.recipe(RMSNORM + 'keep = "ITEMS == 4"')
        space.kbundle("ship")
        yield _first_launch(space)
        space.recipe(RMSNORM.replace('["pow2(cols)"]', json.dumps(_TUNE_BY)))
        update_results(space.folder / "tuning.json", space.folder, lambda _: _winners())
        with (space.folder / "kbundle.toml").open("a") as recipe:
            recipe.write("keep = \"T == '__half'\"")
        space.kbundle("ship")
        yield from _steady(space.folder / "bench.kbundle", space.folder.parent)


def _winners() -> Iterator[Result]:
    """500 made-up winners, for dispatch to choose among. They never leave the workspace."""
    rng = random.Random(0)
    unknown = dict.fromkeys(["runner_up", "default", "driver", "compiler", "code", "space"])
    for rows, cols in itertools.product(range(1, 101), [256, 512, 1024, 2048, 4096]):
        threads = rng.choice([256, 512, 1024])
        items = rng.choice([n for n in (1, 2, 4, 8, 16) if n * threads >= cols])
        winner = Timing({"THREADS": threads, "ITEMS": items}, 1.0)
        about = "rmsnorm", find_device("h100"), Target(90), {"T": "__half"}, _TUNE_BY
        yield Result(*about, (rows, cols), winner, **unknown)


def _first_launch(space: Workspace) -> Row:
    env = double.environment(quiet=True) | {"PYTHONPATH": str(Path(__file__).parent.parent)}
    programs = (partial(space.python, "-c", text, env=env) for text in (_COMPILE, _FIRST_LAUNCH))
    what = "Import, load and first launch, against importing and compiling with NVRTC"
    return faster(what, *best_of(7, *programs), 10)


def _steady(path: Path, scratch: Path) -> Iterator[Row]:
    os.environ |= {"TRITON_LIBCUDA_PATH": str(double.build()), "TRITON_HOME": str(scratch)}
    os.environ["TRITON_DEFAULT_FP_FUSION"] = "1"
    driver = double.Double.attach()
    driver.reset()
    from cuda.bindings import driver as cu

    from benchmarks.triton_peer import Tensor, cuda_tensor, launcher

    rmsnorm = kbundle.load(path)["rmsnorm"]
    x, w, y = (Tensor.like(kbundle.empty(s, "float16")) for s in ((8, 1024), 1024, (8, 1024)))
    args = x, w, y, 8, 1024, 1e-5
    stream = int(cu.cuStreamCreate(1)[1])
    prepared, on_stream = rmsnorm.prepare(*args), rmsnorm.prepare(*args, stream=stream)
    bare, bare_on_stream = (_bare(cu, path, args, handle) for handle in (0, stream))
    triton_rmsnorm = launcher()
    tx, tw, ty = map(cuda_tensor, (x, w, y))

    calls = (
        *(bare, prepared, bare_on_stream, on_stream),
        lambda: triton_rmsnorm[(8,)](x, w, y, 8, 1024, 1e-5, 1024),
        lambda: rmsnorm(x, w, y, 8, 1024, 1e-5),
        lambda: triton_rmsnorm[(8,)](tx, tw, ty, 8, 1024, 1e-5, 1024),
        lambda: rmsnorm(tx, tw, ty, 8, 1024, 1e-5),
    )
    for call in calls:
        call()
    assert len(driver.launches) == len(calls)
    driver.quiet()
    times = _each(calls)
    yield at_most("Prepared launch, against a bare `cuLaunchKernel`", *times[0:2], 2)
    yield at_most("The same on a stream that could be capturing", *times[2:4], 2)
    yield at_most("Repeated call with six arguments, against Triton's", *times[4:6], 0.18)
    yield at_most("The same with CUDA torch tensors", *times[6:8], 0.5)

    def ours(shapes: Iterable[tuple[int, int]]) -> None:
        for rows, cols in shapes:
            rmsnorm(x, w, y, rows, cols, 1e-5)

    def theirs(shapes: Iterable[tuple[int, int]]) -> None:
        for rows, cols in shapes:
            triton_rmsnorm[(rows,)](x, w, y, rows, cols, 1e-5, 1024)

    def compare(what: str, rounds: list[list[tuple[int, int]]], target: float) -> Row:
        each = [[seconds(partial(run, r)) / len(r) for run in (theirs, ours)] for r in rounds]
        return at_most(what, *map(min, zip(*each, strict=True)), target)

    cycle = [(1 + n * 7919 % 25_000, 1024 - 16 * (n // 25_000)) for n in range(_SHAPES)]
    theirs(cycle[:100])
    ours((rows, 960) for rows in range(1, 25_600, 256))
    unseen = [cycle[start : start + 4000] for start in range(0, _SHAPES, 4000)]
    yield compare("A shape never seen, in a bucket seen before", unseen, 0.7)
    yield compare(f"Cycling through {_SHAPES:,} shapes", [cycle] * 5, 0.7)
    yield _memory(partial(ours, cycle[: _SHAPES // 10]), partial(ours, cycle))
    buckets = [(256 * (101 + n // 4), 256 << n % 4) for n in range(10_000)]
    yield compare("A bucket never seen", [buckets[n : n + 1000] for n in range(0, 10_000, 1000)], 3)
    yield from _warming(path, (x, w, y))


def _warming(path: Path, arrays: tuple[Any, ...]) -> Iterator[Row]:
    """Each round has a new library, to which every size is new."""

    def sweep(method: str, arrays: tuple[Any, ...]) -> None:
        call, (x, w, y) = getattr(kbundle.load(path)["rmsnorm"], method), arrays
        for rows in range(1, _WARMED + 1):
            call(x, w, y, rows, 1024, 1e-5)

    placeholders = tuple(kbundle.meta(array.shape, "float16") for array in arrays)
    sweeps = ("__call__", arrays), ("warm", arrays), ("warm", placeholders)
    launched, *warmed = best_of(7, *(partial(sweep, *each) for each in sweeps))
    yield at_most(f"`warm` for {_WARMED:,} sizes, against launching them", launched, warmed[0], 2)
    yield at_most("The same with `kbundle.meta`", launched, warmed[1], 2)


def _memory(few: Callable[[], None], many: Callable[[], None]) -> Row:
    tracemalloc.start()
    peaks = []
    for run in (few, few, many):
        tracemalloc.reset_peak()
        run()
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    sizes, ratio = (f"{peak / 1e6:.1f} MB" for peak in peaks[1:]), peaks[2] / peaks[1]
    what = "Its peak memory, against a tenth of the shapes"
    return Row(what, *sizes, f"{ratio:.2f}x", "flat", ratio < 1.5)


def _each(calls: tuple[Callable[[], object], ...]) -> list[float]:
    loops = (partial(timeit.Timer(call).timeit, _CALLS) for call in calls)
    return [time / _CALLS for time in best_of(25, *loops)]


def _bare(cu: Any, path: Path, args: tuple[Any, ...], stream: int) -> Callable[[], object]:
    bundle = Bundle(path)
    variant = next(v for v in bundle.variants() if v.candidate.params["T"] == "__half")
    module = cu.cuModuleLoadData(bundle.module(variant.module).image)[1]
    function = cu.cuModuleGetFunction(module, variant.function.symbol.encode())[1]
    values = [ctypes.c_uint64(array.address) for array in args[:3]]
    values += [ctypes.c_int(args[3]), ctypes.c_int(args[4]), ctypes.c_float(args[5])]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    call = partial(
        cu.cuLaunchKernel,
        *(function, 8, 1, 1, 256, 1, 1, 0, cu.CUstream(stream), ctypes.addressof(pointers), 0),
    )
    vars(call)["keep_alive"] = values, pointers
    return call
