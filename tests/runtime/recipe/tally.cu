__device__ int total;

extern "C" __global__ void tally() { atomicAdd(&total, STEP); }
