import pytest

from tests.compiler.cuda.bench import both_compilers

TYPES = {
    "int": ("scalar", "int32", 4),
    "const float": ("scalar", "float32", 4),
    "bool": ("scalar", "bool", 1),
    "size_t": ("scalar", "uint64", 8),
    "int64_t": ("scalar", "int64", 8),
    "__half": ("scalar", "float16", 2),
    "Mode": ("scalar", "uint8", 1),
    "Plain": ("scalar", "int32", 4),
    "Pair<int, float>": ("struct", None, 8),
    "Pair<void (*)(int), char>": ("struct", None, 16),
    "float4": ("struct", None, 16),
    "Long": ("struct", None, 4),
    "const __grid_constant__ CUtensorMap": ("tensormap", None, 128),
    "float*": ("pointer", "float32", 8),
    "const __half* __restrict__": ("pointer", "float16", 8),
    "const volatile int*": ("pointer", "int32", 8),
    "float* const": ("pointer", "float32", 8),
    "const float**": ("pointer", None, 8),
    "float* const*": ("pointer", None, 8),
    "void*": ("pointer", None, 8),
    "char*": ("pointer", None, 8),
    "const Long*": ("pointer", None, 8),
    "Rows": ("pointer", None, 8),
}
CONST = {"const __half* __restrict__", "const volatile int*", "float* const*", "const Long*"}
SOURCE = f"""
    #include <cuda.h>
    #include <cuda_fp16.h>
    enum class Mode : unsigned char {{ a }};
    enum Plain {{ b = -1 }};
    template <class A, class B> struct Pair {{ A a; B b; }};
    template <int...> struct Shape {{ int x; }};
    using Long = Shape<{", ".join(map(str, range(300)))}>;
    using Rows = Pair<int, int> (*)[4];
    extern "C" __global__ void every({", ".join(TYPES)}) {{}}
    __global__ void nothing() {{}}
"""


@both_compilers
def test_parameter_types_come_from_the_compiler(bench, compiler):
    functions = bench(SOURCE, "every", "nothing", compiler=compiler).functions
    found = dict(zip(TYPES, functions["every"].parameters, strict=True))
    assert {name: (p.kind, p.dtype, p.size) for name, p in found.items()} == TYPES
    assert {name for name, parameter in found.items() if parameter.const} == CONST
    assert found["const __half* __restrict__"].type == "const __half*"
    assert functions["nothing"].parameters == ()


@pytest.mark.parametrize(("target", "offset"), [("sm_80", 32), ("sm_90", 48), ("sm_100", 64)])
def test_offset_of_an_over_aligned_parameter_is_the_targets_own(bench, target, offset):
    source = "struct alignas(64) Wide { int x; }; __global__ void k(int, Wide, char) {}"
    parameters = bench(source, "k", target=target).functions["k"].parameters
    assert [(p.offset, p.size) for p in parameters] == [(0, 4), (offset, 64), (offset + 64, 1)]


def test_parameter_block_over_four_kilobytes_is_read(bench):
    source = "struct Big { char x[20000]; }; __global__ void k(int, Big, float*) {}"
    parameters = bench(source, "k").functions["k"].parameters
    assert [(p.offset, p.size) for p in parameters] == [(0, 4), (4, 20000), (20008, 8)]
