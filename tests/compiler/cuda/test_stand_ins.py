import pytest

from tests.compiler.cuda.bench import both_compilers

C_HEADERS = ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string")
C_USES = """
    struct Two { int a, b; };
    constexpr float lowest = -INFINITY;
    inline float twice(float x) { return 2 * x; }
    constexpr int cdiv(int a, int b) { return (a + b - 1) / b; }
    static_assert(M_PI > 3.14159 && M_PI < 3.1416 && lowest < -FLT_MAX && INT64_MAX > INT_MAX);
    static_assert(__builtin_bit_cast(int, FLT_MAX) == 0x7f7fffff && FLT_MIN == 0x1p-126f);
    static_assert(FLT_EPSILON == 0x1p-23f && DBL_EPSILON == 0x1p-52 && DBL_MIN == 0x1p-1022);
    static_assert(SIZE_MAX == ~0ull && UINT32_MAX == UINT_MAX && INT64_C(1) << 40 && CHAR_BIT == 8);
    inline void die(const char* why) { fprintf(stderr, "%s", why); exit(EXIT_FAILURE); }
    __global__ void k(float* p, uint8_t a, int64_t b, uint c, ushort d, ptrdiff_t e) {
        assert(a);
        memcpy(p, p + offsetof(Two, b), 4);
        printf("%d", abs(cdiv(c, d)));
        *p = twice(fmaxf(lowest, isnan(*p) ? NAN : M_SQRT1_2));
    }
"""


@pytest.mark.parametrize("spelling", ["{}.h", "c{}"])
def test_c_headers_work_in_both_spellings_beside_unannotated_helpers(bench, spelling):
    includes = "".join(f"#include <{spelling.format(name)}>\n" for name in C_HEADERS)
    assert bench(includes + C_USES, "k").rejected == {}


def test_cxx_headers_are_under_std(bench):
    names = (
        "algorithm array cmath cstdint cstdlib initializer_list limits tuple type_traits utility"
    )
    source = "".join(f"#include <{name}>\n" for name in names.split())
    source += """
        static_assert(std::is_same_v<decltype(std::sqrt(1.f)), float>);
        static_assert(std::is_same<decltype(std::sqrt(1)), double>::value);
        template <class T, std::enable_if_t<std::is_floating_point_v<T>, int> = 0>
        __global__ void k(T* p, std::size_t n, std::uint32_t m) {
            std::array<T, 2> pair{p[0], std::numeric_limits<T>::infinity()};
            auto [a, b] = std::make_tuple(std::exp(pair[0]), std::pow(pair[1], 2));
            std::pair<T, int> kept{std::move(a), std::abs(int(m))};
            std::swap(p[0], p[1]);
            p[2] = std::max<T>(kept.first, std::min({p[3], p[4]})) + std::clamp<T>(b, 0, 1);
            using namespace std;
            p[3] = max(p[0], p[1]) + sqrt(p[2]) + pow(2, m) + isinf(p[4]) + abs(p[5]);
        }
    """
    outcome = bench(source, "k<float>")
    assert outcome.rejected == {}
    assert outcome.module.variables == ()


def test_math_promotes_integer_and_mixed_arguments(bench):
    source = """
        #include <math.h>
        static_assert(sizeof(sqrt(1)) == 8 && sizeof(fmax(1.f, 0.0)) == 8 && sizeof(exp(1.f)) == 4);
        static_assert(sizeof(pow(1.f, 2.f)) == 4 && sizeof(M_PIf) == 4 && MAXFLOAT > 3e38);
        struct Boxed { operator float() const; };
        static_assert(sizeof(sqrt(Boxed())) == 4);
        #include <cmath>
        __global__ void k(float* p, int n) {
            p[0] = sqrt(n) + pow(p[0], 2.0) + fmin(p[1], 1) + fma(p[2], 2.0, n) + ldexp(1, n);
            p[1] = std::pow(p[0], 0.5) + std::fmax(p[1], 0.0) + std::isnan(n) + std::log2(n);
        }
    """
    assert bench(source, "k").rejected == {}


def test_min_and_max_mix_int64_t_with_long_and_size_t(bench):
    source = """
        #include <algorithm>
        #include <cstdint>
        static_assert(std::max(int64_t(-1), 0L) == 0 && std::min(size_t(2), UINT64_MAX) == 2);
        static_assert(std::min<int64_t>(int64_t(-1), size_t(1)) == -1);
        __global__ void k(uint64_t* p, int64_t a, size_t n) {
            p[0] = min(p[0], n) + max(a, 0L) + min(a, n) + min(a, a);
            using namespace std;
            p[1] = min(p[1], n);
        }
    """
    assert bench(source, "k").rejected == {}


def test_less_common_headers_and_host_helpers_parse(bench):
    names = "cinttypes cstdio cstdlib cstring ctime memory.h numeric optional"
    source = "".join(f"#include <{name}>\n" for name in names.split())
    source += """
        inline int level() { return strncmp(getenv("A"), "0", 1) ? std::atoi("1") : puts("off"); }
        __global__ void k(int64_t a, u_int32_t b) {
            std::optional<int> common = std::gcd(b, 4);
            printf("%" PRId64 " %" PRIx32, a + std::clock(), *common);
        }
    """
    assert bench(source, "k").rejected == {}


def test_toolkit_headers_meant_for_the_host_can_be_included(bench):
    names = "cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h math_constants.h"
    source = "".join(f"#include <{name}>\n" for name in names.split())
    source += "static_assert(CUDA_VERSION > 12000); __global__ void k(uint*, CUtensorMap) {}"
    assert bench(source, "k").rejected == {}


def test_what_nvcc_declares_unasked_needs_no_include(bench):
    source = "template <class T> __global__ void k(T* p, uint n) { *p = n < INFINITY ? M_PI : 0; }"
    assert list(bench(source, "k<int32_t>", "k<float>").functions) == ["k<int32_t>", "k<float>"]


def test_mixed_math_and_wide_integers_need_no_include_or_flag(bench):
    source = """
        __global__ void k(float* p, int* q, long long* r) {
            *p = sqrt(*q) + pow(*p, 0.5);
            *r = (__int128(r[1]) * r[2]) >> 64;
        }
    """
    assert bench(source, "k").rejected == {}


def test_source_written_for_nvrtc_keeps_its_own_definitions(bench):
    source = """
        typedef long int64_t;
        constexpr float INFINITY = 1e30f;
        template <class T> __global__ void k(T*, int64_t) {}
    """
    outcome = bench(source, "k<int64_t>", "k<uint8_t>")
    assert list(outcome.functions) == ["k<int64_t>"]
    assert '"uint8_t" is undefined' in outcome.rejected["k<uint8_t>"]


def test_users_header_wins_over_the_stand_in(bench):
    headers = {"include/math.h": "#define MINE 1"}
    source = "#include <math.h>\nstatic_assert(MINE); __global__ void k() {}"
    assert bench(source, "k", headers=headers, include=("include",)).rejected == {}


@both_compilers
def test_ndebug_removes_asserts(bench, compiler):
    source = "__global__ void k(int* p) { assert(*p); }"
    checked = bench("#include <assert.h>\n" + source, "k", compiler=compiler)
    unchecked = bench(source, "k", defines=(("NDEBUG", "1"),), compiler=compiler)
    assert b"__assertfail" in checked.module.image
    assert b"__assertfail" not in unchecked.module.image


def test_each_inclusion_of_assert_h_reads_ndebug_again(bench):
    source = """
        #define NDEBUG
        #include <cassert>
        __global__ void quiet(int* p) { assert(nonsense); }
        #undef NDEBUG
        #include <cassert>
        __global__ void loud(int* p) { assert(*p); }
    """
    assert b"__assertfail" in bench(source, "quiet", "loud").module.image
