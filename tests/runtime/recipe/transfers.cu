__managed__ int level;

extern "C" __global__ void gauge(int* out) { *out = level; }
extern "C" __global__ void copy(const float* from, float* to) { *to = *from; }
