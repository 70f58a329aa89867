#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <stddef.h>

#define UNARY_AS(NAME, SUFFIX, TYPE, EXPRESSION)                                              \
    extern "C" __global__ void unary_##NAME##_##SUFFIX(const TYPE* in, TYPE* out, size_t n) { \
        const size_t step = size_t(gridDim.x) * blockDim.x;                                   \
        for (size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x; i < n; i += step) {    \
            const float x = in[i];                                                            \
            out[i] = TYPE(EXPRESSION);                                                        \
        }                                                                                     \
    }

#define UNARY(NAME, EXPRESSION)             \
    UNARY_AS(NAME, f32, float, EXPRESSION)  \
    UNARY_AS(NAME, f16, __half, EXPRESSION) \
    UNARY_AS(NAME, bf16, __nv_bfloat16, EXPRESSION)

UNARY(neg, -x)
UNARY(abs, fabsf(x))
UNARY(exp, expf(x))
UNARY(log, logf(x))
UNARY(sqrt, sqrtf(x))
UNARY(tanh, tanhf(x))
UNARY(relu, fmaxf(x, 0.0f))
UNARY(sigmoid, 1.0f / (1.0f + expf(-x)))
UNARY(silu, x / (1.0f + expf(-x)))
UNARY(gelu, 0.5f * x * (1.0f + erff(x * float(M_SQRT1_2))))
