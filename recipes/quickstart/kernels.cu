// Ordinary CUDA C++. kbundle.toml lists the template arguments to instantiate.
#include <cuda_fp16.h>

// y = a * x + y. A block covers THREADS * ITEMS consecutive elements.
template <typename T, int THREADS, int ITEMS>
__global__ void __launch_bounds__(THREADS) axpy(float a, const T* x, T* y, long long n) {
    const long long first = static_cast<long long>(blockIdx.x) * THREADS * ITEMS + threadIdx.x;
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
        const long long i = first + item * THREADS;
        if (i < n) y[i] = T(a * float(x[i]) + float(y[i]));
    }
}

// sums[row] = the sum of x[row, :], in float. One block for each row.
template <typename T, int THREADS>
__global__ void __launch_bounds__(THREADS) row_sum(const T* x, float* sums, int cols) {
    __shared__ float partial[THREADS];
    const T* row = x + static_cast<long long>(blockIdx.x) * cols;

    float sum = 0.0f;
    for (int col = threadIdx.x; col < cols; col += THREADS) sum += float(row[col]);
    partial[threadIdx.x] = sum;

    for (int active = THREADS / 2; active > 0; active /= 2) {
        __syncthreads();
        if (threadIdx.x < active) partial[threadIdx.x] += partial[threadIdx.x + active];
    }
    if (threadIdx.x == 0) sums[blockIdx.x] = partial[0];
}
