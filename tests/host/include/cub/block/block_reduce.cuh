// cub::BlockReduce for the host, over one-dimensional blocks.
#pragma once

#include "device.h"

namespace cub {

template <typename T, int THREADS>
class BlockReduce {
public:
    struct TempStorage {
        T values[THREADS];
    };

    explicit BlockReduce(TempStorage& storage) : storage_(storage) {}

    // CUB leaves the result undefined on every thread but the first. NaN exposes a use of it.
    T Sum(T value) {
        storage_.values[threadIdx.x] = value;
        __syncthreads();
        if (threadIdx.x != 0) return T(NAN);
        for (int thread = 1; thread < THREADS; ++thread) value += storage_.values[thread];
        return value;
    }

private:
    TempStorage& storage_;
};

}  // namespace cub
