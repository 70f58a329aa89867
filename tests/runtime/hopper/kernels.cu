// Each block counts itself in out[0], and leaves its cluster's size and its own in out[1] and out[2].
__device__ void report(int* out) {
    if (threadIdx.x) return;
    atomicAdd(out, 1);
    out[1] = __clusterSizeInBlocks();
    out[2] = blockDim.x;
}

extern "C" __global__ void __block_size__((128, 1, 1), (2, 1, 1)) counted(int* out) { report(out); }
extern "C" __global__ void __cluster_dims__() unsized(int* out) { report(out); }
extern "C" __global__ void __launch_bounds__(128, 1, 2) capped(int* out) { report(out); }

// Copies the 32 floats at the start of a one-dimensional tensor map.
struct alignas(64) CUtensorMap_st {
    unsigned long long opaque[16];
};
extern "C" __global__ void fetch(const __grid_constant__ CUtensorMap_st map, float* out) {
    __shared__ alignas(128) float tile[32];
    __shared__ unsigned long long barrier;
    unsigned to = __cvta_generic_to_shared(tile), done = __cvta_generic_to_shared(&barrier);
    asm volatile(
        "{ .reg .pred ready;\n"
        "mbarrier.init.shared::cta.b64 [%1], 1;\n"
        "fence.proxy.async;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], 128;\n"
        "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%2, {%3}], [%1];\n"
        "WAIT: mbarrier.try_wait.parity.shared::cta.b64 ready, [%1], 0;\n"
        "@!ready bra WAIT; }" ::"r"(to), "r"(done), "l"(&map), "r"(0)
        : "memory");
    for (int i = 0; i < 32; i++) out[i] = tile[i];
}

// Lets its successor start early, and waits for its predecessor before it touches x.
extern "C" __global__ void chained(float* x) {
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
    x[0] = 2 * x[0] + 1;
}
