#include "numeric.cuh"

// out = silu(gate) * up. VEC must divide count.
template <typename T, int THREADS, int VEC>
__global__ void __launch_bounds__(THREADS)
    swiglu(const T* __restrict__ gate, const T* __restrict__ up, T* __restrict__ out,
           long long count) {
    const long long i = (static_cast<long long>(blockIdx.x) * THREADS + threadIdx.x) * VEC;
    if (i >= count) return;
    const auto gates = load_pack<VEC>(gate + i), ups = load_pack<VEC>(up + i);
    Pack<T, VEC> result;
#pragma unroll
    for (int v = 0; v < VEC; ++v) {
        const float g = to_float(gates.item[v]);
        result.item[v] = from_float<T>(__fdividef(g, 1.0f + __expf(-g)) * to_float(ups.item[v]));
    }
    store_pack(out + i, result);
}

// x += update, with a grid of any size.
template <typename T>
__device__ __forceinline__ void residual_add(T* x, const T* update, long long count) {
    const long long step = static_cast<long long>(gridDim.x) * blockDim.x;
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step) {
        x[i] = from_float<T>(to_float(x[i]) + to_float(update[i]));
    }
}

// Plain C entry points, which the recipe picks by name.
#define RESIDUAL_ADD(SUFFIX, T)                                                                \
    extern "C" __global__ void residual_add_##SUFFIX(T* x, const T* update, long long count) { \
        residual_add(x, update, count);                                                        \
    }

RESIDUAL_ADD(f32, float)
RESIDUAL_ADD(f16, __half)
RESIDUAL_ADD(bf16, __nv_bfloat16)
