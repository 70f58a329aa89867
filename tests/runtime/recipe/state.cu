__device__ int counter;

template <int STEP> __global__ void bump() { atomicAdd(&counter, STEP); }
template <class T> __global__ void peek(T* out) { *out = counter; }
