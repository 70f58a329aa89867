"""The small kernels that the runtime's tests launch, and stand-ins for other libraries' objects."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from cuda.bindings import driver as cu
from filelock import FileLock

from kbundle.bundle.reader import Bundle
from kbundle.model.devices import find_device
from kbundle.model.targets import Target
from kbundle.tuning.records import Result, Timing, update_results
from tests.project import Project

RECIPE = Path(__file__).parent / "recipe"
WINNERS = {64: 64, 1024: 256, 16384: 1024}
"""THREADS for `scale<float>` on an H100, by bucket."""


def shipped(shared_folder):
    """A copy of the recipe with its bundles, made once for all the processes of a run."""
    folder = shared_folder / "probes"
    with FileLock(shared_folder / "probes.lock"):
        if not (folder / "probes.kbundle").exists():
            shutil.copytree(RECIPE, folder, dirs_exist_ok=True)
            update_results(folder / "tuning.json", folder, lambda _: map(_result, WINNERS))
            for command in ("build", "replay", "prune"):
                Project(folder).json(command)
    return folder


def built_for(sm, recipe, folder):
    """The all-candidates bundle of a copy of a recipe, with `sm` as its target."""
    project = Project(folder)
    project.write({path.name: path.read_bytes() for path in recipe.iterdir() if path.is_file()})
    text = (project / "kbundle.toml").read_text()
    project.write({"kbundle.toml": re.sub("targets = .*", f'targets = ["sm_{sm}"]', text, count=1)})
    project.json("build")
    return next((project / "kbundle-out").glob("*.all.kbundle"))


def _result(bucket):
    unknown = dict.fromkeys(["runner_up", "default", "driver", "compiler", "code", "space"])
    return Result(
        kernel="scale",
        device=find_device("h100"),
        target=Target(90),
        params={"T": "float"},
        tune_by=("pow2(n)",),
        bucket=(bucket,),
        winner=Timing({"THREADS": WINNERS[bucket]}, 1.0),
        **unknown,
    )


def compiled(path, kernel, target="sm_90", **params):
    """The cubin and the symbol that a bundle holds for one candidate."""
    bundle = Bundle(path)
    (variant,) = (
        variant
        for variant in bundle.variants(kernel)
        if str(variant.target) == target and variant.candidate.params == params
    )
    return bundle.module(variant.module).image, variant.function.symbol


def ok(result):
    status, *values = result
    assert not status, status
    return values[0] if values else None


def use_gpu(ordinal=0):
    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(ordinal))))


def new_stream(*, blocking=False):
    if not int(cu.cuCtxGetCurrent()[1] or 0):
        use_gpu()
    return int(ok(cu.cuStreamCreate(0 if blocking else 1)))


class ForeignGraph:
    def __init__(self, stream):
        self.stream, self.executable = stream, None

    def __call__(self):
        ok(cu.cuGraphLaunch(self.executable, self.stream))

    def destroy(self):
        ok(cu.cuGraphExecDestroy(self.executable))


@contextmanager
def capture(stream):
    """Capture as another library would. Yields the graph, to be called after the block."""
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    try:
        yield (graph := ForeignGraph(stream))
    finally:
        ended = cu.cuStreamEndCapture(stream)
    graph.executable = ok(cu.cuGraphInstantiate(ok(ended), 0))
    ok(cu.cuGraphDestroy(ok(ended)))


def on_threads(function, count=1):
    """Call `function(index)` on new threads, all at once, and return the results."""
    barrier = threading.Barrier(count)

    def run(index):
        barrier.wait(60)
        return function(index)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


class Interface:
    """An array known only by `__cuda_array_interface__`, as CuPy's and Numba's are."""

    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, **changes}
