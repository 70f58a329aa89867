"""A file of many kernels goes through the front end once, and gives the code that it would have."""

from contextlib import closing

import pytest

from kbundle.bundle.reader import Bundle
from kbundle.compiler.cuda.ptx import kernel_symbols, without_other_kernels
from kbundle.compiler.recipes import read_recipe
from kbundle.pipeline.ship import ship
from tests.compiler.cuda.bench import both_compilers
from tests.compiler.test_builder import Watched

SOURCE = """
    #include "step.h"
    enum class Mode : short { a };
    __device__ int unread;
    extern "C" __global__ void a(float* p, int n) { *p = sinf(*p) / n * p[1] + STEP; }
    __global__ void b(const double* x, unsigned char* y) { *y = *x; }
    static __global__ void c(Mode m, int* p) { asm("{\\n}"); *p = int(m); }
    template <class T> __global__ void d(T* p) { *p = 4; }
    template __global__ void d<long>(long*);
"""
BUILD = "kbundle-out/kernels.all.kbundle"


def write(project, keys="", source=SOURCE, launched='"a"'):
    recipe = f"""
        targets = [90]
        workloads.main.run = "python main.py"
        kernels.all = {{ source = "k.cu", entry = "*"{keys} }}
    """
    main = f"""
        import kbundle
        for name in [{launched}]:
            kbundle.load("kernels.kbundle")[name](None, 0, grid=1, block=1)
    """
    files = {"kbundle.toml": recipe, "k.cu": source, "main.py": main}
    return project.write({**files, "step.h": "#define STEP 1"})


@both_compilers
def test_functions_are_those_of_a_direct_compile(project, bench, compiler):
    options = ("--use_fast_math", "--fmad=false", "--maxrregcount=24")
    write(project, f', compiler = "{compiler}", options = {list(options)}').run("build", "--strict")
    ours = {v.candidate.kernel: v.function for v in Bundle(project / BUILD).variants()}
    headers = {"step.h": "#define STEP 1"}
    direct = bench(SOURCE, *ours, headers=headers, options=options, compiler=compiler)
    assert (list(ours), ours) == (["a", "b", "c", "d<long>"], direct.functions)
    assert Bundle(project / BUILD).module(0).variables == direct.module.variables


def test_the_front_end_runs_once_until_the_source_changes(project, cold_cache):
    def front_ends():
        jobs = []
        with closing(Watched(crashes=jobs.append)) as pool:
            assert ship(read_recipe(project.folder), workers=pool).error is None
        return sum(not job.translated for job in jobs), len(jobs)

    write(project)
    assert front_ends() == (1, 4)
    write(project, launched='"a", "b"')
    assert front_ends() == (0, 1)
    assert front_ends() == (0, 0)
    before = (project / "kernels.kbundle").read_bytes()
    project.write({"step.h": "#define STEP 2"})
    assert front_ends() == (1, 4)
    assert (project / "kernels.kbundle").read_bytes() != before


def test_a_large_file_is_shared_among_workers_and_ships_the_same_bytes(
    project, tmp_path, monkeypatch
):
    monkeypatch.setattr("kbundle.compiler.batching.MIN_ASSEMBLY", 1)
    write(project)
    found = []
    for jobs in (1, 2):
        monkeypatch.setenv("KBUNDLE_CACHE", str(tmp_path / f"cache{jobs}"))
        project.run("ship", "-j", jobs)
        assert len(Bundle(project / BUILD).parts()) == jobs
        found.append((project / "kernels.kbundle").read_bytes())
    assert found[0] == found[1]


def test_a_kernel_that_the_assembler_refuses_costs_the_others_nothing(project):
    greedy = "__global__ void e(int* p) { __shared__ int s[1 << 16]; s[*p] = 1; *p = s[p[1]]; }"
    (rejection,) = write(project, source=SOURCE + greedy).json("build", status=1)["failed"]
    assert (rejection["kernel"], "shared data" in rejection["message"]) == ("e", True)


@pytest.mark.parametrize(("body", "left"), [("ret;", ["a"]), ("mov.u64 %rd1, b;", ["a", "b"])])
def test_other_kernels_leave_the_ptx_unless_it_names_them(body, left):
    ptx = f".entry a()\n{{\n{body}\n}}\n// .globl b\n.entry b()\n{{\n{{\n}}\nret;\n}}\n.global v;"
    trimmed = without_other_kernels(ptx, {"a"})
    assert (kernel_symbols(trimmed), trimmed.endswith(".global v;")) == (left, True)
    assert trimmed.count("{") == trimmed.count("}")
