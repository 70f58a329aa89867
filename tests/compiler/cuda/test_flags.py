import pytest

from tests.compiler.cuda.bench import both_compilers
from tests.project import Project

FLAGS = [
    *("-O3", "-std=c++20", "--use_fast_math", "-lineinfo", "-Xcompiler", "-fPIC", "-DN=3", "-UM"),
    *("-Xptxas -v,-O3", "--expt-relaxed-constexpr", "--expt-extended-lambda", "-maxrregcount=32"),
    *("-Xcudafe --diag_suppress=177", "--fmad=false", "-ftz=true", "-Werror reorder"),
    *("--diag-suppress 550", "-ccbin=g++", "-restrict", "-I", "en tête, $HOME"),
]
SOURCE = """\ufeff// caf@
#include "größe.h"
#define PUT(x) \\
    *p = x
namespace { __device__ int seen; __global__ void k(__half* p) { assert(p); seen = 1; PUT(N); } }
static_assert(__cplusplus >= 202002L);
"""


def write(project, compiler, options, source):
    recipe = f"""
        targets = ["sm_90"]
        workloads.main.run = ["python", "run.py"]
        [kernels.k]
        source = "mes sources/noyau é.cu"
        entry = "k"
        compiler = "{compiler}"
        options = {options!r}
    """
    return project.write({"kbundle.toml": recipe, "mes sources/noyau é.cu": source})


@both_compilers
def test_awkward_files_and_common_flags_ship_the_same_bytes_from_any_folder(
    tmp_path, monkeypatch, compiler
):
    source = SOURCE.replace("\n", "\r\n").encode().replace(b"@", "é".encode("latin-1"))
    bundles = []
    for name in ("one", "två två"):
        monkeypatch.setenv("KBUNDLE_CACHE", str(tmp_path / f"{name} cache"))
        project = write(Project(tmp_path / name), compiler, FLAGS, source)
        project.write(
            {
                "en tête, $HOME/größe.h": "\ufeff#include <cassert>\n#include <cuda_fp16.h>\n",
                "run.py": """
                    import kbundle
                    kernel = kbundle.load("kernels.kbundle")["k"]
                    kernel(kbundle.empty((1,), "float16"), grid=1, block=1)
                """,
            }
        )
        for command in ("build", "replay", "prune"):
            project.run(command)
        bundles.append((project / "kernels.kbundle").read_bytes())
    assert bundles[0] == bundles[1]
    project.run("extract", "kernels.kbundle", "out")
    (image,) = (path.read_bytes() for path in (project / "out").rglob("*.cubin"))
    assert b".debug_line" in image
    assert bytes(tmp_path) not in image


@both_compilers
@pytest.mark.parametrize("flag", ["--no-such-flag", "-Xptxas=--no-such-flag"])
def test_flag_that_the_compiler_does_not_know_is_refused_by_name(project, compiler, flag):
    write(project, compiler, [flag], "__global__ void k() {}")
    assert "no-such-flag" in project.run("build", status=2).stderr


def test_flags_reach_the_code(bench):
    source = "__global__ void k(float* p) { *p = sinf(*p) / p[1]; }"
    exact, fast = (bench(source, "k", options=o) for o in ((), ("--use_fast_math",)))
    assert fast.functions["k"].code_size < exact.functions["k"].code_size / 2


def test_a_file_built_for_a_debugger_cannot_be_pruned_and_says_so(project):
    write(project, "nvrtc", ["-G"], "__global__ void k() {} __global__ void other() {}")
    project.edit("kbundle.toml", 'workloads.main.run = ["python", "run.py"]', "")
    project.edit("kbundle.toml", "entry", "keep = true\nentry")
    assert "With -G it keeps every kernel" in project.fails("ship")
