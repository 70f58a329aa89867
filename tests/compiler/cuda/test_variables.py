from tests.compiler.cuda.bench import both_compilers

SOURCE = """
    #include <cassert>
    #include <cstdio>
    constexpr int TILE = 4;
    struct Traits { static constexpr bool wide = false; };
    __constant__ float scale = 2;
    __device__ float table[TILE] = {1, 2, 3, 4};
    __device__ int unused = TILE, counter, stored[8], lent;
    __device__ float* target;
    namespace cuda_ops { namespace { __device__ int hidden; } }
    __device__ __noinline__ void bump(int* p) { ++*p; }
    __global__ void reads(float* p, int i) {
        assert(i < TILE);
        printf("%d", i);
        *p = table[i] * scale + sinf(*p) + counter + stored[i] + lent;
        target[i] = 1;
    }
    __global__ void writes(int i) {
        atomicAdd(&counter, 1);
        stored[i] = cuda_ops::hidden++;
        bump(&lent);
    }
"""


@both_compilers
def test_only_the_users_variables_are_listed_and_writes_are_told_from_reads(bench, compiler):
    module = bench(SOURCE, "reads", "writes", compiler=compiler).module
    found = {v.name: (v.size, v.constant, v.written) for v in module.variables}
    assert found == {
        "scale": (4, True, False),
        "table": (16, False, False),
        "unused": (4, False, False),
        "target": (8, False, False),
        "counter": (4, False, True),
        "stored": (32, False, True),
        "lent": (4, False, True),
        "cuda_ops::hidden": (4, False, True),
    }


def test_module_has_no_state_once_its_writer_is_pruned(bench):
    built = bench(SOURCE, "reads", "writes")
    pruned = bench(SOURCE, "reads", symbols=(built.functions["reads"].symbol,))
    assert built.module.stateful
    assert not pruned.module.stateful
