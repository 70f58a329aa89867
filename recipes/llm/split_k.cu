// A GEMM for a few rows, where the time goes into streaming the weights and tiles would be empty.
#include "numeric.cuh"
#include "reduce.cuh"

constexpr int SPLIT_K_WARPS = 4;

// parts[s] = A[:, slice s of k] @ B[:, slice s of k]^T, with A m x k and B n x k. A warp reads one
// slice of one row of B, once for every ROWS rows of A. VEC must divide k.
template <typename T, int SPLIT_K, int ROWS, int VEC>
__global__ void __launch_bounds__(SPLIT_K_WARPS * WARP_SIZE)
    gemm_split_k(const T* __restrict__ a, const T* __restrict__ b, float* __restrict__ parts, int m,
                 int n, int k) {
    const int col = blockIdx.x * SPLIT_K_WARPS + threadIdx.y;
    if (col >= n) return;
    const int row0 = blockIdx.y * ROWS;
    const int slice = (k / VEC + SPLIT_K - 1) / SPLIT_K * VEC;
    const int begin = blockIdx.z * slice, end = min(begin + slice, k);
    a += static_cast<long long>(row0) * k;
    b += static_cast<long long>(col) * k;

    float sum[ROWS] = {};
#pragma unroll 1
    for (int i = begin + threadIdx.x * VEC; i < end; i += WARP_SIZE * VEC) {
        const auto weights = load_pack<VEC>(b + i);
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            if (row0 + r >= m) break;
            const auto inputs = load_pack<VEC>(a + static_cast<long long>(r) * k + i);
#pragma unroll
            for (int v = 0; v < VEC; ++v) {
                sum[r] += to_float(inputs.item[v]) * to_float(weights.item[v]);
            }
        }
    }

    parts += (static_cast<long long>(blockIdx.z) * m + row0) * n + col;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const float total = warp_reduce(sum[r], Sum{});
        if (threadIdx.x == 0 && row0 + r < m) parts[static_cast<long long>(r) * n] = total;
    }
}

// c = the sum of `splits` arrays of `count` floats. Unlike atomics, it adds in a fixed order.
template <typename T>
__global__ void sum_parts(const float* __restrict__ parts, T* __restrict__ c, long long count,
                          int splits) {
    const long long i = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i >= count) return;
    float sum = 0.0f;
    for (int s = 0; s < splits; ++s) sum += parts[s * count + i];
    c[i] = from_float<T>(sum);
}
