import pytest

from kbundle.binaries.cubin import Cubin
from tests.compiler.cuda.bench import both_compilers

FAMILY = """
    template <int N> __device__ void check() { static_assert(N != 3, "three is out of memory"); }
    template <int N> __global__ void k(float* p) {
        static_assert(N != 2, "two is unlucky");
        check<N>();
        __shared__ float tile[N];
        tile[threadIdx.x] = p[1];
        __syncthreads();
        *p = tile[blockIdx.x];
    }
    __device__ void helper(int*) {}
    __device__ int counter;
    __global__ void twice(int*) {}
    __global__ void twice(float*) {}
    __global__ void declared(int*);
"""
NAMED = """
    namespace outer::inner { __global__ void nested(int* p) { *p = 1; } }
    static __global__ void internal(int* p) { *p = 2; }
    namespace { template <int N> __global__ void hidden(int* p) { *p = N; } }
    __device__ __noinline__ int only_for_others(int x) { return x * 77; }
    __global__ void twice(int* p) { *p = only_for_others(*p); }
    __global__ void twice(float* p) { *p = 5; }
"""


def assert_clean(outcome):
    for message in outcome.rejected.values():
        for noise in ("kbundle", "__nv_name_map", "/proc/", "Remark", "warning"):
            assert noise not in message


@both_compilers
def test_each_rejected_entry_gets_its_own_message_and_the_rest_compile(bench, compiler):
    bad = {
        "k<2>": "two is unlucky",
        "k<3>": "three is out of memory",
        "k<20000>": "'k<20000>' uses too much shared data",
        "missing<1>": 'entry `missing<1>`: identifier "missing" is undefined',
        "twice": "pick an overload with a cast",
    }
    outcome = bench(FAMILY, "k<1>", *bad, "k<4>", compiler=compiler)
    assert list(outcome.functions) == ["k<1>", "k<4>"]
    for entry, words in bad.items():
        assert [e for e, message in outcome.rejected.items() if words in message] == [entry]
    assert outcome.rejected["k<2>"].startswith("k.cu(3): error")
    assert_clean(outcome)
    assert outcome.cacheable


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("helper", "is not a `__global__` function"),
        ("counter", "is not a `__global__` function"),
        ("declared", "is not a `__global__` function"),
        ("k", "Give a template every argument"),
        ("k<float>", "entry `k<float>`"),
        ("k<1", "entry `k<1`"),
        ("k<nope>", '"nope" is undefined'),
    ],
)
@pytest.mark.parametrize("siblings", [(), ("k<1>",)])
def test_entry_that_is_no_kernel_is_rejected_by_name(bench, entry, words, siblings):
    outcome = bench(FAMILY, entry, *siblings)
    assert tuple(outcome.functions) == siblings
    assert words in outcome.rejected[entry]
    assert_clean(outcome)


def test_more_rejections_than_the_compilers_error_limit_are_all_told_apart(bench):
    source = 'template <int N> __global__ void k() { static_assert(N % 60 == 0, "no"); }'
    outcome = bench(source, *(f"k<{n}>" for n in range(120)))
    assert list(outcome.functions) == ["k<0>", "k<60>"]
    assert all(f"N={entry[2:-1]}]" in text for entry, text in outcome.rejected.items())


@both_compilers
def test_error_in_the_source_rejects_every_entry_with_its_line(bench, compiler):
    source = "template <int N> __global__ void k() {}\n__device__ int f() { return typo; }"
    outcome = bench(source, "k<1>", "k<2>", compiler=compiler)
    assert outcome.module is None
    assert outcome.rejected["k<1>"] == outcome.rejected["k<2>"]
    assert outcome.rejected["k<1>"].startswith('k.cu(2): error: identifier "typo" is undefined')


@both_compilers
def test_a_rejection_depends_on_the_header_that_was_missing(bench, compiler):
    outcome = bench('#include "later.h"\n__global__ void k() {}', "k", compiler=compiler)
    assert "later.h" in outcome.rejected["k"]
    assert "later.h" in outcome.reads


def test_macro_sweep_rejects_only_the_values_that_fail(bench):
    source = 'static_assert(N < 9, "too many");\n__global__ void k(type* p) { *p = N; }'
    good, bad = (bench(source, "k", macros={"N": n, "type": "int"}) for n in (1, 9))
    assert good.functions["k"].parameters[0].dtype == "int32"
    assert "too many" in bad.rejected["k"]


def test_kernel_that_nobody_wants_cannot_fail_the_assembler(bench):
    source = """
        __global__ void huge(int* p) { __shared__ int t[20000]; t[*p] = 1; *p = t[p[1]]; }
        __global__ void small(int* p) { *p = 1; }
    """
    outcome = bench(source, "small")
    assert (list(outcome.functions), outcome.rejected) == (["small"], {})


def test_instruction_that_the_target_lacks_rejects_only_its_candidate(bench):
    source = """
        template <int N> __global__ void k() { if (N == 2) asm("wgmma.fence.sync.aligned;"); }
    """
    outcome = bench(source, "k<1>", "k<2>", "k<3>", target="sm_80")
    assert list(outcome.functions) == ["k<1>", "k<3>"]
    assert "wgmma" in outcome.rejected["k<2>"]
    assert_clean(outcome)


@both_compilers
def test_kernels_of_any_linkage_compile_and_are_pruned_exactly(bench, compiler):
    kept = ("outer::inner::nested", "internal", "hidden<3>", "(void (*)(float*))twice")
    built = bench(NAMED, "hidden<4>", "(void (*)(int*))twice", *kept, compiler=compiler)
    assert len({function.code for function in built.functions.values()}) == 6
    symbols = tuple(built.functions[entry].symbol for entry in kept)
    pruned = bench(NAMED, *kept, symbols=symbols, compiler=compiler)
    assert Cubin(pruned.module.image).kernels == sorted(symbols)
    assert pruned.functions == {entry: built.functions[entry] for entry in kept}
    assert b"only_for_others" in built.module.image
    assert b"only_for_others" not in pruned.module.image


def test_source_with_no_external_name_gives_the_same_bytes_every_time(bench):
    source = "namespace { template <int N> __global__ void k(int* p) { *p = N; } }"
    assert bench(source, "k<1>").module.image == bench(source, "k<1>").module.image
