"""TileLang from its package. nvcc's bytes vary, so launches are compared by their instructions."""

import textwrap

import pytest

from tests.extras.dsl.conftest import GALLERY, PROGRAMS

HEADERS = {
    "include/outer_h": '#include "inner.h"\n',
    "include/inner_h": "__device__ inline float shaped(float x) { return x * x; }\n",
}
LOWERING = "TileLang begins to compile"
NO_TOOLKIT = "import tilelang.contrib.nvcc as nvcc\nnvcc.CUDA_HOME = ''\n"


@pytest.fixture
def tiles(shipped):
    return shipped(PROGRAMS / "tiles.py", **HEADERS)


def own(run):
    return [launch for launch in run.launches if launch.name.endswith("_kernel")]


def test_a_gemm_is_served_with_stock_instructions_and_no_compiler_at_all(app):
    app.of(GALLERY / "tilelang/main.py", devices=["a100", "h100", "b200"])
    assert app.json("replay")["candidates"] == app.json("prune")["candidates"] == 3
    stock = app.stock()
    app.edit("main.py", "import torch\n", f"import torch\n{NO_TOOLKIT}")
    served = app.served(CC="/nonexistent", CXX="/nonexistent")
    assert LOWERING not in served.printed
    assert own(served) == own(stock) != []


def test_a_shortcut_still_gives_its_host_source(tiles):
    tiles.edit("main.py", "idle = shift(512)", "print(shift(256).get_host_source())")
    assert "TVMFFI" in tiles.served().printed


def test_without_consent_the_cubin_still_serves(tiles):
    assert tiles.report["prune"]["candidates"] == 1
    assert not tiles.report["replay"]["uncaptured"]
    stock = tiles.stock()
    tiles.edit("main.py", "import torch\n", f"import torch\n{NO_TOOLKIT}")
    served = tiles.served(flags=["--on-miss", "error"])
    assert "is left unused" in served.printed
    assert own(served) == own(stock) != []


def test_another_global_target_or_header_is_a_miss(tiles):
    assert "traced from something else" in tiles.served(OFFSET="2", status=1).printed
    assert "has nothing" in tiles.served(device="a100", status=1).printed
    tiles.edit("include/inner.h", "x * x", "x + x")
    assert "traced from something else" in tiles.served(status=1).printed


def test_a_miss_log_rebuilds_a_kernel_or_names_the_call_and_what_it_lacks(tiles):
    tiles.edit("include/inner.h", "x * x", "x + x")
    tiles.edit("main.py", "idle = shift(512)", "")
    tiles.served(flags=["--host-code"], KBUNDLE_MISS_LOG="header.jsonl")
    tiles.edit("include/inner.h", "x + x", "x * x")
    logged = tiles.served(flags=["--host-code"], OFFSET="2", KBUNDLE_MISS_LOG="global.jsonl")
    tiles.json("replay")
    error = tiles.fails("prune", "--trace", "header.jsonl")
    assert "main.shift does not compile for that call" in error
    assert "include/inner.h, which this machine lacks or has another of" in error
    tiles.json("prune", "--trace", "global.jsonl")
    assert own(tiles.served(OFFSET="2")) == own(logged) != []


def test_another_route_is_left_to_tilelang_and_named(tiles):
    other = """
        try:
            tilelang.compile(shift.get_tir(512), execution_backend="nvrtc")
        except RuntimeError:
            print("NVRTC is not given the header's folder.")
    """
    tiles.edit("main.py", "idle = shift(512)", textwrap.dedent(other))
    (left,) = tiles.json("replay")["uncaptured"]
    assert (left["kernel"], "default route" in left["cause"]) == ("main.shift", True)
