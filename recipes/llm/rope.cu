// The macro INTERLEAVED says which elements of a head form a pair: neighbours (1), or those half a
// head apart (0). Checkpoints come in both conventions.
#include "numeric.cuh"

// Rotary position embedding, in place, on (tokens, heads, head_dim). Token t is at position + t.
// One block for each token: x walks the pairs and y the heads, which all turn by the same angles.
template <typename T, int WARPS>
__global__ void __launch_bounds__(32 * WARPS)
    rope(T* x, int heads, int head_dim, int position, float theta) {
    const int pairs = head_dim / 2;
    x += static_cast<long long>(blockIdx.x) * heads * head_dim;

#pragma unroll 1
    for (int pair = threadIdx.x; pair < pairs; pair += 32) {
        // Angles reach thousands of radians, where __sincosf has no accuracy left.
        const float frequency = exp2f(-log2f(theta) * pair / pairs);
        float sine, cosine;
        sincosf((position + blockIdx.x) * frequency, &sine, &cosine);

#if INTERLEAVED
        const int first = 2 * pair, second = first + 1;
#else
        const int first = pair, second = pair + pairs;
#endif
#pragma unroll 1
        for (int head = threadIdx.y; head < heads; head += WARPS) {
            T* vector = x + head * head_dim;
            const float u = to_float(vector[first]), v = to_float(vector[second]);
            vector[first] = from_float<T>(u * cosine - v * sine);
            vector[second] = from_float<T>(v * cosine + u * sine);
        }
    }
}
