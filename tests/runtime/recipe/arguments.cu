#include <cuda_bf16.h>
#include <cuda_fp16.h>

struct Box {
    int count;
    double weight;
};
struct alignas(64) CUtensorMap_st {
    unsigned long long opaque[16];
};

extern "C" __global__ void scalars(bool flag, signed char i8, unsigned short u16, int i32,
                                   unsigned u32, long long i64, float f32, double f64, __half f16,
                                   __nv_bfloat16 bf16) {}
extern "C" __global__ void pointers(const float* x, void* raw, const float* view) {}
extern "C" __global__ void halves(__half* f16, __nv_bfloat16* bf16) {}
extern "C" __global__ void boxed(char before, Box box) {}
extern "C" __global__ void mapped(int before, const __grid_constant__ CUtensorMap_st map) {}
