// Reductions on warp shuffles. Every thread must take part, and every thread gets the result.
#pragma once

constexpr int WARP_SIZE = 32;

struct Sum {
    __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces each aligned group of LANES lanes.
template <int LANES = WARP_SIZE, typename Op>
__device__ __forceinline__ float warp_reduce(float value, Op op) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = op(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    return value;
}

// `scratch` is shared memory. Using it again needs a barrier in between.
template <int WARPS, typename Op>
__device__ __forceinline__ float block_reduce(float value, Op op, float (&scratch)[WARPS]) {
    static_assert((WARPS & (WARPS - 1)) == 0, "the butterfly needs a power of two");
    value = warp_reduce(value, op);
    if (threadIdx.x % WARP_SIZE == 0) scratch[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    return warp_reduce<WARPS>(scratch[threadIdx.x % WARPS], op);
}
