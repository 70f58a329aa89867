import json
import os
import sys
from contextlib import closing

import pytest

from kbundle.bundle.reader import Bundle
from kbundle.compiler.cuda import libraries, wheels
from tests.compiler.cuda.bench import Bench, both_compilers, needs_nvcc
from tests.project import Project

UNUSED = """
    #include <cublas_v2.h>
    #include <cudnn.h>
    #include "nccl.h"
    #define CUBLAS_CHECK(call) check(call, CUBLAS_STATUS_SUCCESS)
    __global__ void k(half* p) { *p = __float2half(1); }
"""


@both_compilers
def test_an_unused_host_header_stops_nothing(bench, compiler):
    outcome = bench(UNUSED, "k", compiler=compiler)
    assert (list(outcome.functions), outcome.note) == (["k"], "")


def test_a_fault_of_the_sources_own_is_not_blamed_on_an_unused_header(bench):
    message = bench(UNUSED.replace("= __float2half(1)", "= typo"), "k").rejected["k"]
    assert "typo" in message
    assert "cudnn" not in message


@both_compilers
@pytest.mark.parametrize(
    "use",
    [
        "__global__ void k(cudssStatus_t*) {}",
        "#if CUDSS_VERSION < 9\n__global__ void k() {}\n#endif",
    ],
)
def test_a_header_that_is_needed_and_missing_names_its_package(bench, compiler, use):
    message = bench(f"#include <cudss.h>\n{use}", "k", compiler=compiler).rejected["k"]
    assert "cudss.h comes with the package nvidia-cudss-cu1" in message


@pytest.mark.parametrize(
    ("header", "cuda", "package"),
    [
        ("curand_kernel.h", 13, "nvidia-curand"),
        ("curand_kernel.h", 12, "nvidia-curand-cu12"),
        ("cusparseLt.h", 12, "nvidia-cusparselt-cu12"),
        ("cufftdx.hpp", 12, "nvidia-mathdx"),
    ],
)
def test_each_cuda_has_its_own_packages(header, cuda, package):
    (line,) = libraries.advice([f'error: cannot open source file "{header}"'], cuda)
    assert line.endswith(f"`pip install {package}`.")


@both_compilers
def test_installing_or_upgrading_a_wheel_recompiles(project, tmp_path, compiler):
    project.write(
        {
            "kbundle.toml": f"""
                targets = [90]
                kernels.k = {{ source = "k.cu", entry = "k", compiler = "{compiler}" }}
            """,
            "k.cu": "#include <cufftdx.hpp>\n__global__ void k(int* p) { *p = VALUE; }",
        }
    )
    header = tmp_path / "site/nvidia/mathdx/include/cufftdx.hpp"
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])

    def build():
        out, _ = project.spawn("build", "--json", env={"PYTHONPATH": path}).communicate()
        return json.loads(out)

    assert "nvidia-mathdx" in build()["failed"][0]["message"]
    header.parent.mkdir(parents=True)
    for value, compiled in ((1, 1), (2, 1), (2, 0)):
        header.write_text(f"#define VALUE {value}")
        report = build()
        assert (report["error"], report["compiled"]) == (None, compiled)
    inputs = Bundle(project / "kbundle-out/kernels.all.kbundle").origin.inputs
    assert str(tmp_path) not in json.dumps(inputs)


BRANCH = """
    #define VALUE 2
    #else
    #define VALUE 1
    #endif
    __global__ void k(int (*p)[VALUE]) {}
"""
INSTALLED = {
    "cudss.h": '#pragma once\n#include "cudss_api.h"\n#define cudssSolve cudssSolve_v2\n',
    "cudss_api.h": """
        #include <cuda.h>
        #include <cuda_fp8.h>
        /* #define COMMENTED 1 */
        #ifdef __linux__
        #define SOLVER_LEVEL \\
            3
        #endif
        inline __host__ int cudssSolve_v2() { return 0; }
    """,
}


def branch(outcome):
    assert outcome.rejected == {}
    return "[2]" in outcome.functions["k"].parameters[0].type


@pytest.fixture
def with_wheel(tmp_path_factory):
    """A bench whose worker has a wheel with a header that NVRTC cannot parse."""
    site = tmp_path_factory.mktemp("site")
    Project(site / "nvidia/cudss/include").write(INSTALLED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(site), *sys.path]))
        patch.syspath_prepend(site)
        wheels._top_level_paths.cache_clear()
        with closing(Bench(tmp_path_factory.mktemp("bench"))) as bench:
            yield bench
    wheels._top_level_paths.cache_clear()


@both_compilers
def test_an_installed_header_gives_its_macros_and_those_of_its_includes(with_wheel, compiler):
    source = """
        #include <cudss.h>
        #define JOIN(a, b) a##b
        #if defined(cudssSolve) && JOIN(SOLVER_, LEVEL) == 3 && CUDA_VERSION >= 12000 \\
            && defined __CUDA_FP8_TYPES_EXIST__ && !defined COMMENTED
    """
    outcome = with_wheel(source + BRANCH, "k", compiler=compiler)
    assert (branch(outcome), outcome.note) == (True, "")


@both_compilers
def test_an_absent_header_leaves_the_installed_ones_as_they_are(with_wheel, compiler):
    source = """
        #include <cutensor.h>
        #include <cudss.h>
        #if defined(cudssSolve) && !__has_include(<cufile.h>)
    """
    assert branch(with_wheel(source + BRANCH, "k", compiler=compiler))


@both_compilers
def test_each_undefined_macro_tested_after_an_absent_header_is_named(bench, compiler):
    source = """
        #ifdef BEFORE
        #endif
        #include <cutensor.h>
        #include "guarded.h"
        #define JOIN(a, b) a##b
        #define HAS(x) defined(HAS_##x)
        #define OUTER INNER
        #if 0
        #if SKIPPED
        #endif
        #elif OUTER || JOIN(PAS, TED) || HAS(IT) || !defined OUTER || !__linux__
        #endif
        #ifdef __CUDA_FP8_TYPES_EXIST__ /* a
        b */
    """
    guarded = "#ifndef GUARD_H\n#define GUARD_H\n#ifndef API\n#define API\n#endif\n#endif\n"
    options = ("--disable-warnings",)
    outcome = bench(
        source + BRANCH, "k", headers={"guarded.h": guarded}, compiler=compiler, options=options
    )
    assert not branch(outcome)
    assert outcome.note.startswith(
        "warning[uncertain-branch]: "
        "`#if` took API, INNER, PASTED, HAS_IT, __CUDA_FP8_TYPES_EXIST__ as undefined, without the "
        "header cutensor.h."
    )


def test_a_test_of_an_absent_librarys_own_macro_is_refused_by_name(bench):
    source = "#include <cudnn.h>\n#include <cutensor.h>\n#if defined(cutensorCreate) || OTHER"
    message = bench(source + BRANCH, "k").rejected["k"]
    assert "took cutensorCreate, OTHER as undefined" in message
    assert "pip install cutensor-cu1" in message


@needs_nvcc
@pytest.mark.parametrize(("header", "moves"), [("cufile.h", True), ("cutensor.h", False)])
def test_a_doubt_goes_to_nvcc_only_if_that_has_the_header(bench, project, header, moves):
    script = f'#!/bin/sh\nexec g++ -isystem {project.folder} "$@"\n'
    (project.write({"bin/g++": script, "cufile.h": "#define LEVEL 3"}) / "bin/g++").chmod(0o755)
    options = (f"--compiler-bindir={project / 'bin/g++'}",)
    source = f"#include <{header}>\n#if LEVEL == 3{BRANCH}"
    outcome = bench(source, "k", compiler="auto", options=options)
    assert (branch(outcome), "nvcc" in outcome.toolchain) == (moves, moves)
    assert "took LEVEL as undefined" in outcome.note


@both_compilers
@pytest.mark.parametrize(
    "test",
    [
        "#pragma GCC system_header\n#ifdef WIDE",
        '#pragma GCC diagnostic ignored "-Wundef"\n#pragma nv_diag_suppress 193\n#if WIDE',
        "#ifndef WIDE\n#define WIDE\ntypedef int wide;",
    ],
    ids=["system header", "warning off", "like a guard"],
)
def test_no_pragma_or_default_hides_a_tested_macro(bench, compiler, test):
    source = f"#include <cudss.h>\n{test}\n#endif\n__global__ void k() {{}}"
    assert "took WIDE as undefined" in bench(source, "k", compiler=compiler).note
