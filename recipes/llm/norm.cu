// NVRTC refuses the umbrella cub/cub.cuh, which also holds host code.
#include <cub/block/block_reduce.cuh>

#include "numeric.cuh"

// y = x / sqrt(mean(x^2) + eps) * w along each row. A block keeps its row in registers and so reads
// it once, which needs cols <= THREADS * ITEMS.
template <typename T, int THREADS, int ITEMS>
__global__ void __launch_bounds__(THREADS)
    rmsnorm(const T* __restrict__ x, const T* __restrict__ w, T* __restrict__ y, int rows, int cols,
            float eps) {
    using BlockReduce = cub::BlockReduce<float, THREADS>;
    __shared__ typename BlockReduce::TempStorage scratch;
    __shared__ float scale;

    if (blockIdx.x >= rows) return;
    const int first = threadIdx.x;
    const long long offset = static_cast<long long>(blockIdx.x) * cols + first;
    x += offset;
    y += offset;
    w += first;

    float values[ITEMS];
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        values[i] = first + i * THREADS < cols ? to_float(x[i * THREADS]) : 0.0f;
        squares += values[i] * values[i];
    }

    // CUB gives the total to thread 0 alone.
    squares = BlockReduce(scratch).Sum(squares);
    if (threadIdx.x == 0) scale = rsqrtf(squares / cols + eps);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        if (first + i * THREADS < cols) {
            y[i * THREADS] = from_float<T>(values[i] * scale * to_float(w[i * THREADS]));
        }
    }
}
