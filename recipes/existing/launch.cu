#include <cuda_runtime.h>

#include <stdexcept>

template <typename T, int TILE>
__global__ void transpose(const T* x, T* y, int rows, int cols) {
    __shared__ T tile[TILE][TILE + 1];

    int row = blockIdx.y * TILE + threadIdx.y, col = blockIdx.x * TILE + threadIdx.x;
    if (row < rows && col < cols) tile[threadIdx.y][threadIdx.x] = x[size_t(row) * cols + col];
    __syncthreads();

    row = blockIdx.y * TILE + threadIdx.x, col = blockIdx.x * TILE + threadIdx.y;
    if (row < rows && col < cols) y[size_t(col) * rows + row] = tile[threadIdx.x][threadIdx.y];
}

void launch_transpose(const float* x, float* y, int rows, int cols, cudaStream_t stream) {
    const dim3 grid((cols + 7) / 8, (rows + 7) / 8), block(8, 8);
    transpose<float, 8><<<grid, block, 0, stream>>>(x, y, rows, cols);
    if (const cudaError_t error = cudaGetLastError()) {
        throw std::runtime_error(cudaGetErrorString(error));
    }
}
