"""The host's cost of a launch. The driver is the no-op double, so no time is a GPU's."""

import ctypes
import os
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import kbundle
from benchmarks.report import Row, at_most, best_of, faster
from benchmarks.workspace import RMSNORM, Workspace, workspace
from kbundle.bundle.reader import Bundle
from tests import double

_CALLS = 20_000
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
        yield from _steady(space.folder / "bench.kbundle", space.folder.parent)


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

    from benchmarks.triton_peer import Tensor, launcher

    rmsnorm = kbundle.load(path)["rmsnorm"]
    x, w, y = (Tensor.like(kbundle.empty(s, "float16")) for s in ((8, 1024), 1024, (8, 1024)))
    args = x, w, y, 8, 1024, 1e-5
    stream = int(cu.cuStreamCreate(1)[1])
    prepared, on_stream = rmsnorm.prepare(*args), rmsnorm.prepare(*args, stream=stream)
    bare, bare_on_stream = (_bare(cu, path, args, handle) for handle in (0, stream))
    triton_call = launcher(*args)

    def full_call() -> None:
        rmsnorm(x, w, y, 8, 1024, 1e-5)

    calls = bare, prepared, bare_on_stream, on_stream, triton_call, full_call
    for call in calls:
        call()
    assert len(driver.launches) == len(calls)
    driver.quiet()
    times = _each(calls)
    yield at_most("Prepared launch, against a bare `cuLaunchKernel`", *times[0:2], 2)
    yield at_most("The same on a stream that could be capturing", *times[2:4], 2)
    yield at_most("Full call with six arguments, against Triton's", *times[4:6], 0.5)

    rows = iter(range(9, 1 << 30))
    fresh = min(timeit.repeat(lambda: rmsnorm(x, w, y, next(rows), 1024, 1e-5), number=2000)) / 2000
    yield at_most("The same when every call has a new shape", times[4], fresh, None)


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
