"""CuTe DSL and TileLang as vLLM and SGLang use them. Run this in a server's environment."""

from importlib.util import find_spec

import pytest

from kbundle.bundle.reader import Bundle
from tests.extras.dsl.conftest import NO_COMPILER, PROGRAMS


@pytest.fixture(autouse=True)
def _packages(monkeypatch):
    if not all(map(find_spec, ["cutlass", "quack", "flashinfer", "tilelang"])):
        pytest.skip("needs CuTe DSL, quack, FlashInfer and TileLang")
    monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "1")


def test_each_kind_of_kernel_is_served_in_an_empty_home_with_no_compiler(app):
    report = app.of(PROGRAMS / "server_kernels.py").json("ship")
    # FlashInfer 0.7.6 gives the driver an empty kernel in PTX, to ask about clusters.
    assert {each["kernel"] for each in report["replay"]["uncaptured"]} <= {"fi_norm_cluster_probe"}
    assert (report["prune"]["candidates"], report["check"]["misses"]) == (5, [])
    served = app.served(CUDA_HOME="/nonexistent", **NO_COMPILER)
    assert not served.compiled
    assert "begins to compile" not in served.printed
    assert "quack.rmsnorm" not in served.traced
    shipped = {variant.function.code for variant in Bundle(app / "app.kbundle").variants()}
    assert len(shipped) == 5
    assert shipped <= {launch.code for launch in served.launches}
