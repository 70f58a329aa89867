#include <cuda_runtime.h>
#include <stdint.h>

#include <cassert>
#include <cfloat>
#include <cmath>

#ifndef THREADS
#define THREADS 128
#endif

namespace nn {

constexpr bool is_power_of_two(uint n) { return n && !(n & (n - 1)); }
static_assert(is_power_of_two(THREADS), "the reduction halves the block");

template <typename Op>
__device__ float block_reduce(float value, Op op) {
    __shared__ float partial[THREADS];
    __syncthreads();
    partial[threadIdx.x] = value;
    for (uint active = THREADS / 2; active > 0; active /= 2) {
        __syncthreads();
        if (threadIdx.x < active) {
            partial[threadIdx.x] = op(partial[threadIdx.x], partial[threadIdx.x + active]);
        }
    }
    __syncthreads();
    return partial[0];
}

// One block for each row.
__global__ void softmax(const float* x, float* y, int32_t cols) {
    assert(blockDim.x == THREADS);
    const int64_t row = int64_t(blockIdx.x) * cols;

    float top = -INFINITY;
    for (int32_t i = threadIdx.x; i < cols; i += THREADS) top = std::fmax(top, x[row + i]);
    top = block_reduce(top, [](float a, float b) { return std::fmax(a, b); });

    float sum = 0.0f;
    for (int32_t i = threadIdx.x; i < cols; i += THREADS) sum += std::exp(x[row + i] - top);
    sum = std::fmax(block_reduce(sum, [](float a, float b) { return a + b; }), FLT_MIN);

    for (int32_t i = threadIdx.x; i < cols; i += THREADS) {
        y[row + i] = std::exp(x[row + i] - top) / sum;
    }
}

}  // namespace nn
