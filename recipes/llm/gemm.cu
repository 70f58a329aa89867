// A batched GEMM on CUDA cores, for any shape and alignment. It does not use tensor cores.
#include "numeric.cuh"

// A block is SIDE x SIDE threads, each with a BM/SIDE x BN/SIDE patch of C in registers.
constexpr int SIDE = 16;
constexpr int GEMM_THREADS = SIDE * SIDE;

// Left alone, the compiler takes 129 registers for the largest tile, one too many for two blocks.
constexpr int BLOCKS_PER_SM = 2;

// One operand's EXTENT x BK tile on its way from global memory, through registers, to shared
// memory. There it is float and k-major whatever the source's layout, so one inner loop serves all.
template <typename T, int EXTENT, int BK, bool K_CONTIGUOUS>
struct Tile {
    // The padding spreads transposing stores over the banks and keeps rows 16-byte aligned.
    static constexpr int PITCH = EXTENT + 4;
    static constexpr int FLOATS = BK * PITCH;
    static constexpr int STAGED = EXTENT * BK / GEMM_THREADS;
    static constexpr int FRAGMENT = EXTENT / SIDE;
    static constexpr int RUN = FRAGMENT < 4 ? FRAGMENT : 4;

    // Neighbouring threads fetch along the source's contiguous axis, LINES lines at a time.
    static constexpr int WIDTH = K_CONTIGUOUS ? BK : EXTENT;
    static constexpr int LINES = GEMM_THREADS / WIDTH;
    static_assert(GEMM_THREADS % WIDTH == 0 && STAGED * GEMM_THREADS == EXTENT * BK);

    T staged[STAGED];

    // Reads the tile at (first, k0) of an operand of `extent` by `k`, with zeros past its edges.
    __device__ __forceinline__ void fetch(const T* from, int ld, int first, int extent, int k0,
                                          int k) {
        const int col = (K_CONTIGUOUS ? k0 : first) + threadIdx.x % WIDTH;
        const int line = (K_CONTIGUOUS ? first : k0) + threadIdx.x / WIDTH;
        const int lines_left =
            col < (K_CONTIGUOUS ? k : extent) ? (K_CONTIGUOUS ? extent : k) - line : 0;
        from += static_cast<long long>(line) * ld + col;
#pragma unroll
        for (int i = 0; i < STAGED; ++i, from += static_cast<long long>(LINES) * ld) {
            staged[i] = i * LINES < lines_left ? *from : from_float<T>(0.0f);
        }
    }

    __device__ __forceinline__ void commit(float* tile) const {
        const int col = threadIdx.x % WIDTH;
#pragma unroll
        for (int i = 0; i < STAGED; ++i) {
            const int line = threadIdx.x / WIDTH + i * LINES;
            tile[K_CONTIGUOUS ? col * PITCH + line : line * PITCH + col] = to_float(staged[i]);
        }
    }

    // Where element i of a thread's fragment lies along the tile. Eight in a row for each thread
    // would put two threads' 16-byte reads in the same banks, so runs of four are interleaved.
    __device__ __forceinline__ static int position(int thread, int i) {
        return (i / RUN * SIDE + thread) * RUN + i % RUN;
    }

    __device__ __forceinline__ static void read(const float* tile, int kk, int thread,
                                                float (&fragment)[FRAGMENT]) {
#pragma unroll
        for (int i = 0; i < FRAGMENT; i += RUN) {
            const auto run = load_pack<RUN>(tile + kk * PITCH + position(thread, i));
#pragma unroll
            for (int j = 0; j < RUN; ++j) fragment[i + j] = run.item[j];
        }
    }
};

// C[i] = A[i] @ B[i / group] for each i < batch. A is m x k, C is m x n, and B is k x n, or n x k
// with TRANS_B. ld* step between rows and stride_* between matrices, both in elements.
template <typename T, bool TRANS_B, int BM, int BN, int BK>
__global__ void __launch_bounds__(GEMM_THREADS, BLOCKS_PER_SM)
    gemm(const T* __restrict__ a, const T* __restrict__ b, T* __restrict__ c, int m, int n, int k,
         int lda, int ldb, int ldc, int batch, int group, long long stride_a, long long stride_b,
         long long stride_c) {
    using TileA = Tile<T, BM, BK, true>;
    using TileB = Tile<T, BN, BK, TRANS_B>;
    constexpr int TM = TileA::FRAGMENT, TN = TileB::FRAGMENT;
    constexpr int STAGE = TileA::FLOATS + TileB::FLOATS;

    // Two stages. Dynamic, since the largest tiles pass the 48 KB that a static array may have.
    extern __shared__ __align__(16) float dynamic_shared[];

    if (blockIdx.z >= batch) return;
    a += blockIdx.z * stride_a;
    b += blockIdx.z / group * stride_b;
    c += blockIdx.z * stride_c;
    const int row0 = blockIdx.y * BM, col0 = blockIdx.x * BN;
    const int ty = threadIdx.x / SIDE, tx = threadIdx.x % SIDE;

    TileA next_a;
    TileB next_b;
    next_a.fetch(a, lda, row0, m, 0, k);
    next_b.fetch(b, ldb, col0, n, 0, k);

    float sum[TM][TN] = {};
#pragma unroll 1
    for (int k0 = 0, stage = 0; k0 < k; k0 += BK, stage ^= 1) {
        float* tile_a = dynamic_shared + stage * STAGE;
        float* tile_b = tile_a + TileA::FLOATS;
        next_a.commit(tile_a);
        next_b.commit(tile_b);
        // One barrier a step is enough: a thread that runs ahead writes to the other stage.
        __syncthreads();

        // These loads are in flight during the arithmetic below.
        next_a.fetch(a, lda, row0, m, k0 + BK, k);
        next_b.fetch(b, ldb, col0, n, k0 + BK, k);

#pragma unroll 4
        for (int kk = 0; kk < BK; ++kk) {
            float from_a[TM], from_b[TN];
            TileA::read(tile_a, kk, ty, from_a);
            TileB::read(tile_b, kk, tx, from_b);
#pragma unroll
            for (int i = 0; i < TM; ++i) {
#pragma unroll
                for (int j = 0; j < TN; ++j) sum[i][j] += from_a[i] * from_b[j];
            }
        }
    }

#pragma unroll
    for (int i = 0; i < TM; ++i) {
        const int row = row0 + TileA::position(ty, i);
        if (row >= m) break;
        T* out = c + static_cast<long long>(row) * ldc + col0;
#pragma unroll
        for (int j = 0; j < TN; ++j) {
            const int col = TileB::position(tx, j);
            if (col0 + col < n) out[col] = from_float<T>(sum[i][j]);
        }
    }
}
