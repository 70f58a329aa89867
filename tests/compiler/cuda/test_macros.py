"""Under NVRTC a source has the macros that it would have under nvcc."""

import platform
import re

import pytest

from kbundle.compiler.cuda import directives, macro_table, toolkit
from kbundle.compiler.cuda.macros import HostMacros
from tests.compiler.cuda.bench import both_compilers, needs_nvcc
from tests.compiler.cuda.macro_table import expansions, preprocess

KERNEL = "\n__global__ void k() {}\n"
VERSIONS = re.compile(r"__CUDACC_VER_\w+|__CUDA_API_VER_\w+|(__CUDART_API|CUDART|CUDA)_VERSION")
OF_A_RELEASE = re.compile(r"_?NV_\w+|RESOURCE_ABI_\w+|__PTR")
"""What the toolkit's headers happen to leave defined."""
INTEGER = re.compile(r"(?:[-+*/|&<>()~ ]|\b(?:0x[\da-f]+|\d+)[ul]*\b)+", re.IGNORECASE)
HOST = ("__GNUC__", "__GNUC_MINOR__", "__GLIBC_MINOR__", "__x86_64__")


def holds(condition):
    return f"#if !({condition})\n#error\n#endif\n"


def listed(source, *options):
    return set(re.findall(r"^#define (\w+)", preprocess(source, "-Xcompiler=-dM", *options), re.M))


@pytest.fixture(scope="module")
def tabled_host():
    table = macro_table.macros("default")
    if expansions("", HOST) != {name: table[name].value for name in HOST}:
        pytest.skip("the table is of another host compiler")
    if not toolkit.find_nvcc().version.startswith("13.0"):
        pytest.skip("the table is of another nvcc")


@needs_nvcc
@pytest.mark.usefixtures("tabled_host")
@pytest.mark.parametrize(
    ("headers", "target", "options"),
    [
        ("", "sm_90", ()),
        ("", "sm_75", ("--std=c++14", "--use_fast_math", "--extended-lambda")),
        ("stdint.h float.h", "sm_90a", ("--std=c++17", "--undefine-macro=__unix__")),
        ("cuda_runtime.h limits.h cmath cstdio", "sm_100f", ("--device-debug",)),
        ("cinttypes type_traits algorithm", "sm_120a", ("--std=c++20",)),
        ("cuda.h cuda_fp16.h cuda_bf16.h", "sm_80", ()),
    ],
)
def test_every_macro_is_nvccs(bench, headers, target, options):
    source = "".join(f"#include <{name}>\n" for name in headers.split())
    flags = (f"-arch={target}", *options)
    names = listed(source, *flags)
    others = {name for dialect in macro_table.dialects() for name in macro_table.macros(dialect)}
    others |= {"__USE_FAST_MATH__", "__CUDA_FTZ", "__EDG__", "__CUDACC_EXTENDED_LAMBDA__"}
    tests = {name: f"!defined {name}" for name in others - names}
    for name, value in expansions(source, names - {"__CUDACC_VER__"}, *flags).items():
        tests[name] = f"defined {name}"
        if INTEGER.fullmatch(value) and re.search(r"\d", value) and not VERSIONS.fullmatch(name):
            tests[name] += f" && ({name}) == ({value})"
    assert len(names) > 2000
    # Each macro that differs adds a kernel of its name.
    source += "".join(
        f'#if !({test})\nextern "C" __global__ void differs_{name}() {{}}\n#endif\n'
        for name, test in tests.items()
        if not OF_A_RELEASE.fullmatch(name)
    )
    outcome = bench(source + KERNEL, "*", describe=True, target=target, options=options)
    assert outcome.rejected == {}
    assert (" ".join(outcome.source_info.entries), outcome.note) == ("k", "")


@both_compilers
def test_macros_are_found_through_other_macros_and_in_code(bench, compiler):
    source = "#define JOIN(a, b) a##b\n#define IS(x) defined(__##x##__)\n#define BIG LONG_MAX\n"
    source += holds("__BYTE_ORDER__ != __ORDER_BIG_ENDIAN__ && defined(M_PI) && INT_MAX > 40000")
    source += "#define JOIN4(a, b, c, d) a##b##c##d\n" + holds("JOIN4(U, CHAR, _, MAX) == 255")
    source += holds("JOIN(SHRT, _MAX) == 32767 && IS(unix) && BIG > INT_MAX && GIVEN == 8")
    source += """
        static_assert(__SIZEOF_LONG__ == 8 && PATH_MAX == 4096 && sizeof("INT_MAX") == 8);
        static_assert(1'0 == 10 && INT_MAX == 0x7fffffff && '"' && M_PI > 3);
        static_assert(sizeof(R"(M_PI)") == 5);
        #undef BUFSIZ
        #define BUFSIZ 3
        #include <stdio.h>
        #ifndef INFINITY
        #error
        #endif
        template <int N> __global__ void k(float* p) { static_assert(N == 3); *p = INFINITY; }
    """
    outcome = bench(source, "k<BUFSIZ>", compiler=compiler, defines=(("GIVEN", "CHAR_BIT"),))
    assert (outcome.rejected, outcome.note) == ({}, "")


@both_compilers
def test_a_header_brings_its_macros_where_it_is_included(bench, compiler):
    source = "#include <cuda_runtime.h>\n" + holds("!defined INT32_MAX && !defined FLT_MAX")
    source += "#define H <cstdint>\n#include H\n" + holds("INT_FAST16_MAX > INT32_MAX && !FLT_DIG")
    source += holds("UINT64_C(1) << 40 && UINT32_C(0) - 1 > 0 && __GNUC_PREREQ(4, 99)")
    source += '#define TEXT "not defined here"\nstatic_assert(sizeof TEXT == 17);\n'
    source += "#undef INT32_MAX\n#include <stdint.h>\n" + holds("!defined INT32_MAX")
    outcome = bench(source + KERNEL, "k", compiler=compiler)
    assert (outcome.rejected, outcome.note) == ({}, "")


@both_compilers
def test_a_header_that_a_macro_names_by_absolute_path_is_like_any_other(bench, tmp_path, compiler):
    (header := tmp_path / "far.h").write_text(holds("defined __linux__ && !defined OTHER"))
    source = f'#include <cutensor.h>\n#define FAR "{header}"\n#include FAR' + KERNEL
    outcome = bench(source, "k", compiler=compiler)
    assert outcome.rejected == {}
    assert "took OTHER as undefined" in outcome.note


@both_compilers
def test_libcuxx_brings_the_macros_of_the_c_headers_that_it_wraps(bench, compiler):
    source = "#include <cuda/std/cstdint>\n#include <cuda/std/cfloat>\n"
    source += holds("INT32_MAX > 40000 && defined SIZE_MAX && FLT_DIG == 6")
    outcome = bench(source + KERNEL, "k", compiler=compiler)
    assert (outcome.rejected, outcome.note) == ({}, "")


def test_errors_spell_macros_as_the_source_does(bench):
    message = bench(holds("INT_MAX") + "int x = INT_MAX + typo;" + KERNEL, "k").rejected["k"]
    assert "k.cu(4)" in message
    assert "int x = INT_MAX + typo;" in message


@pytest.mark.heavy
@pytest.mark.parametrize("copied", [False, True])
def test_the_toolkit_never_sees_the_hosts_macros_even_in_a_sweep(bench, copied):
    source = "#include <cfloat>\n#include <cuda/std/type_traits>\n#include <cuda_fp16.h>\n"
    source += holds("__GNUC__ && __GLIBCXX__ && defined __NVCC__ && FLT_DIG == 6 && N > 0")
    include = toolkit.find_nvrtc().include if copied else ()
    for value in (1, 2):
        outcome = bench(source + KERNEL, "k", macros={"N": value}, include=include)
        assert (outcome.rejected, outcome.note) == ({}, "")


DOUBTFUL = pytest.mark.parametrize(
    ("source", "doubt"),
    [
        ("#include <cuda/std/bit>\n#ifdef EDOM", "took EDOM as undefined"),
        ("#if __has_include(<vector>)", "did not find vector"),
    ],
)


@DOUBTFUL
def test_what_nvrtc_cannot_know_is_said(bench, source, doubt):
    assert doubt in bench(f"{source}\n#endif{KERNEL}", "k").note


@needs_nvcc
@DOUBTFUL
def test_what_nvrtc_cannot_know_goes_to_nvcc(bench, source, doubt):
    source += "\n#define N 2\n#else\n#define N 1\n#endif\n__global__ void k(int (*p)[N]) {}"
    outcome = bench(source, "k", compiler="auto")
    assert "[2]" in outcome.functions["k"].parameters[0].type
    assert doubt in outcome.note


def test_a_processor_or_dialect_with_no_table_is_doubted(monkeypatch):
    texts = [holds("defined __linux__")]
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    assert HostMacros([], texts).guessed == []
    assert HostMacros(["--std=c++23"], texts).guessed == ["__linux__"]
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert HostMacros([], texts).guessed == ["__linux__"]


def test_a_macro_that_nvrtc_would_not_restore_needs_nvcc(bench):
    source = '#pragma push_macro("N")\n#define N 1\n#pragma pop_macro("N")' + KERNEL
    assert "cannot take `#pragma pop_macro` at k.cu(3)" in bench(source, "k").rejected["k"]


def test_renaming_leaves_the_names_of_headers_alone():
    text = '#include <linux/a.h>\n#if __has_include(<linux/b.h>) && linux // "\n#include "linux"'
    assert directives.renamed(text, {"linux"}) == text.replace("& linux", "& __kb_linux")
