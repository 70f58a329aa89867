template <class T, int THREADS> __global__ void scale(T* x, float factor, int n) {
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i < n) x[i] *= factor;
}

template <int THREADS> __global__ void __launch_bounds__(THREADS) row(float* x) { x[0] = THREADS; }
template <bool WIDE> __global__ void vector(float* x) { x[0] = WIDE; }
template <int KIB> __global__ void hungry() {}

// Reverses x through n floats of shared memory.
extern "C" __global__ void reverse(float* x, int n) {
    extern __shared__ float staged[];
    for (int i = threadIdx.x; i < n; i += blockDim.x) staged[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = staged[n - 1 - i];
}

extern "C" __global__ void bare(int n) {}
