__global__ void of_load(int* x) { *x = 2; }
__global__ void spare(int* x) { *x = 3; }

void launch_of_load() { of_load<<<1, 1>>>(nullptr); }
