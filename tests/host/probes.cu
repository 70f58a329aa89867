// Kernels that probe the shim itself.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <typename From, typename To>
__global__ void convert(const From* from, To* to, int count) {
    for (int i = 0; i < count; ++i) to[i] = To(float(from[i]));
}

extern "C" __global__ void count_visits(float* visits) {
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    visits[block * blockDim.x * blockDim.y * blockDim.z + thread] += STEP;
}

template <bool BARRIER>
__global__ void reverse(float* x) {
    extern __shared__ float dynamic_shared[];
    dynamic_shared[threadIdx.x] = x[threadIdx.x];
    if (BARRIER) __syncthreads();
    x[threadIdx.x] = dynamic_shared[blockDim.x - 1 - threadIdx.x];
}

extern "C" __global__ void swap_lanes(float* x, int active) {
    if (threadIdx.x < active) x[threadIdx.x] = __shfl_xor_sync(0xffffffffu, x[threadIdx.x], 5);
}
