/* libcublas: what its prototypes alone do not tell. */
#include "dry.h"

#include <cublas_v2.h>

cublasStatus_t cublasGetVersion(cublasHandle_t handle, int *version) {
    GIVE(version, CUBLAS_VERSION);
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode) {
    GIVE(mode, CUBLAS_DEFAULT_MATH);
}

cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t *mode) {
    GIVE(mode, CUBLAS_POINTER_MODE_HOST);
}
