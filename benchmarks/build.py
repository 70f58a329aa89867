"""Cold builds against serial NVRTC. kbundle's times include starting Python and its workers."""

from collections.abc import Iterator, Sequence

from benchmarks.plain_nvrtc import compile_one
from benchmarks.report import Row, faster, seconds
from benchmarks.workspace import RMSNORM, workspace
from kbundle.compiler.planning import BuildPlan, PlannedCandidate
from kbundle.compiler.recipes import read_recipe
from kbundle.model.recipe import Recipe
from kbundle.model.recipe.program import macro_text

GEMM = """
[kernels.gemm]
source = "gemm.cu"
entry = "gemm<{T}, {TRANS_B}, {BM}, {BN}, {BK}>"
params = { T = ["float", "__half", "__nv_bfloat16"], TRANS_B = [false, true] }
tune = { BM = [128, 64, 32], BN = [128, 64], BK = [16, 32] }
"""
SWEEP = """
[kernels.total]
source = "sweep.cu"
entry = "total"
tune = { WIDTH = [32, 64, 128, 256, 512, 1024], DEPTH = [1, 2, 4, 8] }
"""
SWEEP_SOURCE = """\
#include <cub/block/block_reduce.cuh>

extern "C" __global__ void total(const float* x, float* sums) {
    using Reduce = cub::BlockReduce<float, WIDTH>;
    __shared__ Reduce::TempStorage storage;
    float mine[DEPTH];
    for (int i = 0; i < DEPTH; ++i) mine[i] = x[(blockIdx.x * DEPTH + i) * WIDTH + threadIdx.x];
    const float sum = Reduce(storage).Sum(mine);
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}
"""


def run() -> Iterator[Row]:
    yield _cold("template family that includes CUB", RMSNORM, 25)
    yield _cold("code-generation-bound family", GEMM, 1.6)
    yield _cold("macro sweep over CUB", SWEEP, 4)


def alone(recipe: Recipe, planned: PlannedCandidate, options: Sequence[str] = ()) -> bytes:
    unit = planned.unit
    macros = [f"-D{name}={macro_text(value)}" for name, value in unit.constants.items()]
    source = recipe.folder / unit.program.source
    return compile_one(source, planned.entry, str(unit.target), [*macros, *options])


def _cold(what: str, tables: str, factor: float) -> Row:
    with workspace() as space:
        space.recipe(tables)
        (space.folder / "sweep.cu").write_text(SWEEP_SOURCE)
        recipe = read_recipe(space.folder).complete({})
        candidates = BuildPlan(recipe).candidates
        serial = seconds(lambda: [alone(recipe, planned) for planned in candidates])
        ours = space.kbundle("build", "-j2", "--strict").seconds
    return faster(f"Cold build, {what}, {len(candidates)} candidates", serial, ours, factor)
