import json
import os
import sys

import pytest

from kbundle.bundle.reader import Bundle
from kbundle.compiler.cuda import libraries
from tests.compiler.cuda.bench import both_compilers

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


@pytest.mark.parametrize(
    ("source", "asks"),
    [
        ("#define NEW (OLD >= 12)\n#define OLD \\\n CUBLAS_VER_MAJOR\n#if NEW", True),
        ("#define HAS __has_include(<cublas_v2.h>)\n#if 0\n#elif HAS", True),
        ("#ifndef CUBLAS_VERSION\n#define CUBLAS_VERSION 0", True),
        ("#ifndef CUBLAS_UTILS_H\n#define CUBLAS_UTILS_H\n#define OK CUBLAS_STATUS_SUCCESS", False),
        ("// see kernels/*\n#if CUBLAS_VERSION\n/* new */", True),
        ("#ifdef USE_CUBLAS", False),
    ],
)
def test_a_question_about_a_library_is_seen_through_macros(source, asks):
    assert libraries.is_asked_about(["cublas_v2.h"], [source.encode()]) == asks
