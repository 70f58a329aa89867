#include "factor.h"
extern "C" __global__ void scale(float* x) { *x *= FACTOR; }
