#include "numeric.cuh"
#include "reduce.cuh"

// softmax(scale * scores) in place, along the last axis of (heads, queries, keys). The queries are
// the last positions of the context, and each gives weight zero to the keys after its own.
// A block keeps its row in registers, which needs keys <= THREADS * ITEMS.
template <typename T, int THREADS, int ITEMS>
__global__ void __launch_bounds__(THREADS) softmax(T* scores, int queries, int keys, float scale) {
    __shared__ float maxima[THREADS / WARP_SIZE], sums[THREADS / WARP_SIZE];
    const float minus_infinity = __uint_as_float(0xff800000u);

    const int first = threadIdx.x;
    const int visible = keys - queries + blockIdx.x % queries + 1;
    scores += static_cast<long long>(blockIdx.x) * keys + first;

    float values[ITEMS];
    float largest = minus_infinity;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        const bool masked = first + i * THREADS >= visible;
        values[i] = masked ? minus_infinity : scale * to_float(scores[i * THREADS]);
        largest = fmaxf(largest, values[i]);
    }
    largest = block_reduce(largest, Max{}, maxima);

    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        values[i] = __expf(values[i] - largest);
        sum += values[i];
    }
    const float inverse = __fdividef(1.0f, block_reduce(sum, Sum{}, sums));

#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
        if (first + i * THREADS < keys) scores[i * THREADS] = from_float<T>(values[i] * inverse);
    }
}
