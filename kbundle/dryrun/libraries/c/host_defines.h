/* Stands for NVIDIA's headers that are absent from a plain install of torch, or need more. */
#pragma once

#define CUDARTAPI
#define CUDARTAPI_CDECL
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define __cudart_builtin__
#define __device__
#define __device_builtin__
#define __forceinline__ inline
#define __host__
