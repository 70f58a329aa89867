import pytest

from kbundle.binaries.cubin import Cubin
from tests import sample
from tests.compiler.cuda.bench import both_compilers

SOURCE = """
    extern "C" __global__ void add_f32(float*) {}
    static __global__ void add_internal(int (*)[2]) {}
    namespace ops { __global__ void scale(float*) {} }
    namespace { __global__ void hidden() {} }
    enum class Mode { a, b };
    template <class T, unsigned N, Mode M> __global__ void tiled(T*) {}
    template __global__ void tiled<float, 4, Mode::b>(float*);
    static __device__ float negate(float x) { return -x; }
    template <float (*F)(float)> __global__ void map(float* p) { *p = F(*p); }
    template __global__ void map<negate>(float*);
    template <int N> __global__ void never() {}
    __device__ void add_helper() {}
"""


@both_compilers
def test_star_lists_every_kernel_under_a_name_that_compiles(bench, compiler):
    entries = bench(SOURCE, "*", describe=True, compiler=compiler).source_info.entries
    tiled = "tiled<float, 4u, (Mode)1>"
    assert entries == ("add_f32", "add_internal", "hidden", "map<&negate>", "ops::scale", tiled)
    assert tuple(bench(SOURCE, *entries, compiler=compiler).functions) == entries


def test_glob_takes_only_what_it_matches(bench):
    assert bench(SOURCE, "add_*", describe=True).source_info.entries == ("add_f32", "add_internal")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (SOURCE, "`mul*` matches no kernel of k.cu. It has add_f32, add_internal"),
        ("template <int N> __global__ void mul() {}", "A template counts only where"),
        ("__global__ void mul(int) {} __global__ void mul(float) {}", "mul, which k.cu overloads"),
        ("__global__ void mul() { typo; }", 'k.cu(1): error: identifier "typo"'),
    ],
)
def test_pattern_with_no_usable_match_says_why(bench, source, words):
    outcome = bench(source, "mul*", describe=True)
    assert not (outcome.source_info and outcome.source_info.entries)
    assert words in outcome.rejected["mul*"]


def test_a_kernel_for_some_architectures_is_built_for_just_those(project):
    source = """
        extern "C" __global__ void plain() {}
        #if __CUDA_ARCH__ >= 900
        extern "C" __global__ void new_way() {}
        #else
        extern "C" __global__ void old_way() {}
        #endif
    """
    recipe = """
        targets = [80, 90]
        kernels.both = { source = "k.cu", entry = "[po]*" }
        kernels.new = { source = "k.cu", entry = "new_*" }
    """
    project.write({"k.cu": source, "kbundle.toml": recipe}).run("build", "--strict")
    assert sample.shipped(project, "kbundle-out/kernels.all.kbundle") == {
        ("plain", "sm_80"),
        ("plain", "sm_90"),
        ("old_way", "sm_80"),
        ("new_way", "sm_90"),
    }
    project.edit("kbundle.toml", "new_*", "absent_*")
    assert "kernels.new: `absent_*` matches no kernel" in project.fails("build")


def test_file_of_a_hundred_kernels_is_one_module_and_ships_only_those_launched(project):
    stamps = "\n".join(f"STAMP({n})" for n in range(100))
    project.write(
        {
            "kbundle.toml": """
                targets = ["sm_90"]
                kernels.all = { source = "k.cu", entry = "*" }
                workloads.main.run = ["python", "run.py"]
            """,
            "k.cu": '#define STAMP(n) extern "C" __global__ void put##n(int* p) { *p = n; }\n'
            + stamps,
            "run.py": """
                import kbundle
                for name in ("put7", "put42"):
                    kernel = kbundle.load("kernels.kbundle")[name]
                    kernel(kbundle.empty((1,), "int32"), grid=1, block=1)
            """,
        }
    )
    project.run("ship")

    def modules(bundle, folder):
        project.run("extract", bundle, folder)
        cubins = (project / folder).rglob("*.cubin")
        return [Cubin(path.read_bytes()).kernels for path in cubins]

    assert [len(m) for m in modules("kbundle-out/kernels.all.kbundle", "built")] == [100]
    assert modules("kernels.kbundle", "shipped") == [["put42", "put7"]]
