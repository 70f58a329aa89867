/* libcufft, whose handles are integers and whose inputs are not marked const. */
#include "dry.h"

#include <cufftXt.h>

cufftResult cufftCreate(cufftHandle *plan) { GIVE(plan, 1); }

cufftResult cufftXtMakePlanMany(cufftHandle plan, int rank, long long *sizes,
                                long long *input_sizes, long long input_stride,
                                long long input_distance, cudaDataType input_type,
                                long long *output_sizes, long long output_stride,
                                long long output_distance, cudaDataType output_type,
                                long long batch, size_t *workspace, cudaDataType type) {
    GIVE(workspace, 0);
}
