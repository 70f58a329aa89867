from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbundle.binaries.cubin import Cubin
from kbundle.model.errors import CompileError
from tests.compiler.cuda import bench as _bench

bench = _bench.bench

SOURCE = """
    extern "C" {
    __global__ void __launch_bounds__(128) tiled(float* p, int n) {
        __shared__ float tile[100];
        tile[threadIdx.x] = *p;
        __syncthreads();
        *p = tile[n];
    }
    __global__ void dynamic(float* p) { extern __shared__ float rest[]; *p = rest[threadIdx.x]; }
    __global__ void stack(float* p, int n) {
        volatile float local[64];
        for (int i = 0; i < n; ++i) local[i] = p[i];
        *p = local[n / 2];
    }
    __global__ void __maxnreg__(32) hungry(float* p) {
        float held[64];
        for (int i = 0; i < 64; ++i) held[i] = p[i * 9];
        __syncthreads();
        for (int i = 0; i < 64; ++i) p[i] = held[i];
    }
    #if __CUDA_ARCH__ >= 900
    __global__ void __cluster_dims__(2, 1, 1) clustered() {}
    #endif
    }
"""


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90a", "sm_100", "sm_120"])
def test_resources_and_bounds_are_read_on_every_target(bench, target):
    outcome = bench(SOURCE, "tiled", "dynamic", "stack", "hungry", target=target)
    tiled, dynamic, stack, hungry = outcome.functions.values()
    assert (tiled.static_shared, tiled.max_threads, tiled.local) == (400, 128, 0)
    assert (dynamic.static_shared, dynamic.max_threads, dynamic.cluster) == (0, None, None)
    assert stack.local == 256
    assert 0 < tiled.registers < 24 < hungry.registers <= 32
    assert hungry.local > 0


@pytest.fixture(scope="module")
def clustered(bench):
    return bench(SOURCE, "clustered")


def test_cluster_size_is_read(clustered):
    assert clustered.functions["clustered"].cluster == (2, 1, 1)


@pytest.mark.parametrize("image", [b"", b"\x7fELF", b"not a cubin" * 20])
def test_something_else_is_a_compile_error(image):
    with pytest.raises(CompileError, match="not a valid cubin"):
        Cubin(image)


def test_truncated_cubin_is_a_compile_error(clustered):
    image = clustered.module.image
    with pytest.raises(CompileError, match="not a valid cubin"):
        Cubin(image[: len(image) // 2])


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(random=st.randoms(use_true_random=True), edits=st.integers(1, 40))
def test_damaged_cubin_raises_nothing_but_compile_error(clustered, random, edits):
    image = bytearray(clustered.module.image)
    # The header and the section table are small, and matter most.
    regions = [range(64), range(len(image)), range(len(image) - 3000, len(image))]
    for position in random.choices(random.choice(regions), k=edits):
        image[position] = random.choice([0, 0xFF, random.randrange(256)])
    with suppress(CompileError):
        cubin = Cubin(bytes(image))
        for symbol in cubin.kernels:
            assert all(slot.size >= 0 for slot in cubin.parameter_slots(symbol))
            assert cubin.function(symbol, ()).code_size <= len(image)
