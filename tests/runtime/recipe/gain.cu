// OFFSET is a macro, so each candidate is a module of its own.
__constant__ float gain = 1;
__constant__ int table[4];

extern "C" __global__ void amplify(float* x) { x[0] = x[0] * gain + table[1] + OFFSET; }
