import pytest

from kbundle.compiler.cuda import toolkit
from kbundle.compiler.jobs import CrashError
from tests.compiler.cuda.bench import needs_nvcc

KERNEL = 'template <int N> __global__ void k(int* p) { static_assert(N < 9, "big"); *p = N; }\n'
LAUNCHER = KERNEL + "void launch(int* p) { k<0><<<1, 1>>>(p); }\n"
RECIPE = """
    targets = ["sm_90"]
    [kernels.k]
    source = "k.cu"
    entry = "k<{N}>"
    tune = { N = [1, 2] }
"""


def wrap_nvcc(project, monkeypatch, script):
    """An nvcc that answers --version as the real one does, and otherwise runs `script` first."""
    real = toolkit.find_nvcc().path
    text = f'#!/bin/sh\nif [ "$1" != --version ]; then\n{script}\nfi\nexec "{real}" "$@"\n'
    (project.write({"nvcc": text}) / "nvcc").chmod(0o755)
    monkeypatch.setenv("KBUNDLE_NVCC", str(project / "nvcc"))


@pytest.mark.parametrize(
    ("host_code", "construct"),
    [
        ("void launch(int* p) { k<0><<<1, 1>>>(p); }", "the `<<<>>>` launch at k.cu(2)"),
        ("__host__ void setup() {}", "the `__host__` function at k.cu(2)"),
        ("#include <vector>", "the header vector at k.cu(2)"),
        ("void wait() { cudaMemset(0, 0, 0); }", "the host API's cudaMemset at k.cu(2)"),
    ],
)
def test_nvrtc_names_the_construct_that_it_cannot_take(bench, host_code, construct):
    message = bench(KERNEL + host_code, "k<1>").rejected["k<1>"]
    assert f"NVRTC cannot take {construct}." in message
    assert 'compiler = "auto"' in message


def test_rejected_entry_never_moves_its_batch_to_nvcc(bench):
    outcome = bench(KERNEL, "k<1>", "k<9>", "k<nope>", compiler="auto")
    assert set(outcome.toolchain) == {"nvrtc", "headers"}
    assert list(outcome.functions) == ["k<1>"]


@needs_nvcc
def test_typo_is_reported_without_the_host_code_that_nvrtc_tripped_on(bench):
    outcome = bench(LAUNCHER + "int x = typo;", "k<1>", compiler="auto")
    assert outcome.rejected["k<1>"].count("error") == 1
    assert outcome.note == ""


@needs_nvcc
def test_verdict_without_nvcc_is_dropped_once_it_appears(project, cold_cache, monkeypatch):
    project.write({"kbundle.toml": RECIPE, "k.cu": LAUNCHER})
    with monkeypatch.context() as patch:
        patch.setenv("KBUNDLE_NVCC", "")
        message = project.json("build", "-j1", status=1)["failed"][0]["message"]
        assert "cannot take the `<<<>>>` launch at k.cu(2). Install nvcc" in message
        assert project.json("build", status=1)["cached"] == 2
    report = project.json("build", "-j1")
    assert (report["compiled"], report["failed"]) == (2, [])
    assert report["notes"] == [
        "k.cu: compiled with nvcc, since NVRTC cannot take the `<<<>>>` launch at k.cu(2)."
    ]
    assert project.json("build")["cached"] == 2


def test_asking_for_a_missing_nvcc_says_how_to_get_it(project, monkeypatch):
    monkeypatch.setenv("KBUNDLE_NVCC", "")
    project.write({"kbundle.toml": RECIPE + '    compiler = "nvcc"', "k.cu": KERNEL})
    assert "install nvcc" in project.fails("build")


@needs_nvcc
@pytest.mark.parametrize(
    "death",
    [
        "kill -KILL $$",
        "echo \"nvcc error   : 'cicc' died due to signal 9 (Kill signal)\"; exit 9",
        "echo 'k.cu(1): error: half-written'; echo Killed; exit 137",
        "echo 'g++: fatal error: Killed signal terminated program cc1plus'; exit 1",
    ],
)
def test_killed_nvcc_is_never_cached(project, cold_cache, monkeypatch, death):
    project.write({"kbundle.toml": RECIPE + '    compiler = "nvcc"', "k.cu": KERNEL})
    wrap_nvcc(project, monkeypatch, death)
    assert "crashed twice" in project.run("build", "-j1", status=1).stderr
    assert not list(cold_cache.rglob("*" + "[0-9a-f]" * 16 + "*"))


@needs_nvcc
@pytest.mark.parametrize("step", ["*", "*/dev/null*"], ids=["probing", "preprocessing"])
def test_host_compiler_killed_under_nvcc_is_a_crash(bench, project, step):
    script = f'case "$*" in --version) ;; {step}) kill -KILL $$;; esac\nexec g++ "$@"'
    (project.write({"g++": f"#!/bin/sh\n{script}\n"}) / "g++").chmod(0o755)
    with pytest.raises(CrashError):
        bench(LAUNCHER, "k<1>", compiler="auto", options=(f"--compiler-bindir={project / 'g++'}",))


@needs_nvcc
def test_nvcc_outcome_names_the_files_and_tools_that_it_used(bench):
    source = '#include "a.h"\n#if 0\n#include "b.h"\n#endif\n__global__ void k() {}'
    outcome = bench(source, "k", headers={"a.h": "// a", "b.h": "// b"}, compiler="nvcc")
    assert outcome.reads == ("a.h", "k.cu")
    assert set(outcome.toolchain) == {"nvcc", "host compiler"}
