"""CUDA C++ that takes seconds to parse: CUB and its kin, precompiled headers, and nvcc."""

import shutil
from contextlib import closing

import pytest

from tests.compiler.cuda import bench as _bench
from tests.compiler.cuda.bench import Bench, needs_nvcc
from tests.project import RECIPES, Project

bench = _bench.bench

HOST = (
    "algorithm array cassert cfloat climits cmath cstddef cstdint cstdio cstdlib cstring "
    "functional limits tuple type_traits utility cuda.h cuda_runtime.h"
)
TOOLKIT = (
    "cub/block/block_reduce.cuh cooperative_groups.h cooperative_groups/reduce.h mma.h "
    "cuda_fp8.h cuda_pipeline.h cuda/std/cmath"
)
MIXED = """
    constexpr float lowest = -INFINITY;
    __global__ void k(float* p, const __half* h, __nv_fp8_e4m3* q, int64_t n, uint m) {
        using Reduce = cub::BlockReduce<float, 128>;
        __shared__ Reduce::TempStorage storage;
        namespace cg = cooperative_groups;
        auto warp = cg::tiled_partition<32>(cg::this_thread_block());
        nvcuda::wmma::fragment<nvcuda::wmma::matrix_a, 16, 16, 16, __half,
                               nvcuda::wmma::row_major> a;
        nvcuda::wmma::load_matrix_sync(a, h, 16);
        const std::array<float, 2> x{std::max(lowest, std::sqrt(p[n])), float(a.x[0])};
        const float sum = Reduce(storage).Sum(cg::reduce(warp, x[0], cg::plus<float>()));
        q[m] = __nv_fp8_e4m3(std::min(sum + x[1], std::numeric_limits<float>::max()));
    }
"""
SWEPT = """
    #include <cub/block/block_reduce.cuh>
    #include "scale.h"
    static_assert(BLOCK_THREADS <= 256, "too wide");
    namespace {
    __global__ void k(float* p) {
        using Reduce = cub::BlockReduce<float, BLOCK_THREADS>;
        __shared__ Reduce::TempStorage storage;
        *p = SCALE * Reduce(storage).Sum(p[threadIdx.x]);
    }
    }
"""


@pytest.mark.parametrize("order", [f"{HOST} {TOOLKIT}", f"{TOOLKIT} {HOST}"], ids=["host", "cub"])
def test_stand_ins_mix_with_the_toolkits_libraries_whichever_comes_first(bench, order):
    outcome = bench("".join(f"#include <{name}>\n" for name in order.split()) + MIXED, "k")
    assert outcome.rejected == {}
    assert outcome.module.variables == ()


def test_precompiled_header_changes_no_code_and_hides_no_read(tmp_path):
    def sweep(threads, scale=2, **options):
        headers = {"scale.h": f"#define SCALE {scale}"}
        return fresh(SWEPT, "k", macros={"BLOCK_THREADS": threads}, headers=headers, **options)

    def headers_made():
        return {(path, path.stat().st_mtime_ns) for path in scratch.rglob("*.pch")}

    (scratch := tmp_path / "scratch").mkdir()
    with pytest.MonkeyPatch.context() as patch, closing(Bench(tmp_path)) as fresh:
        patch.setattr("tempfile.tempdir", str(scratch))
        first = sweep(64)
        made = headers_made()
        refused, second, edited = sweep(512), sweep(128), sweep(128, scale=3)
        assert len(made) == 1
        assert headers_made() == made
        alone = sweep(128, symbols=(second.functions["k"].symbol,))
    with closing(Bench(tmp_path / "elsewhere")) as fresh:
        elsewhere = sweep(128, symbols=(second.functions["k"].symbol,))
    assert "too wide" in refused.rejected["k"]
    assert len({outcome.functions["k"].code for outcome in (first, second, edited)}) == 3
    assert {"k.cu", "scale.h"} <= set(second.reads)
    assert second.functions == alone.functions
    assert alone.module == elsewhere.module


@needs_nvcc
def test_umbrella_cub_header_goes_to_nvcc_and_its_kernels_match_no_pattern(bench):
    source = "#include <cub/cub.cuh>\n__global__ void k() {}"
    outcome = bench(source, "*", describe=True, compiler="auto")
    assert outcome.source_info.entries == ("k",)
    assert outcome.note.endswith("NVRTC cannot take the umbrella header cub/cub.cuh.")


@needs_nvcc
def test_existing_recipe_ships_one_kernel_of_each_file(tmp_path):
    ignored = shutil.ignore_patterns("kbundle-out", "*.kbundle")
    project = Project(shutil.copytree(RECIPES / "existing", tmp_path / "existing", ignore=ignored))
    report = project.json("build", "--strict")
    assert report["candidates"] == 2 * (3 + 30 + 2)
    assert [note.partition(",")[0] for note in report["notes"]] == ["launch.cu: compiled with nvcc"]
    project.run("ship")
    shipped = project.json("inspect", "existing.kbundle")["candidates"]
    assert sorted(c["kernel"] for c in shipped) == sorted(
        2 * ["softmax", "transpose", "unary_relu_f32"]
    )


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_the_real_headers_of_nvidias_wheels_are_used_or_passed_over(project, compiler):
    source = """
        #include <cublas_v2.h>
        #include <curand_kernel.h>
        __global__ void noise(half* x) {
            curandStatePhilox4_32_10_t state;
            curand_init(1, threadIdx.x, 0, &state);
            x[threadIdx.x] = curand_uniform(&state);
        }
    """
    table = f'kernels.k = {{ source = "k.cu", entry = "noise", compiler = "{compiler}" }}'
    report = project.write({"k.cu": source, "kbundle.toml": f"targets = 90\n{table}"}).json("build")
    assert (report["candidates"], report["failed"], report["notes"]) == (1, [], [])
