"""TileLang from its package. nvcc's bytes vary, so launches are compared by their instructions."""

import textwrap

import pytest

from tests.extras.dsl.conftest import ABSOLUTE_PATH, GALLERY, NO_COMPILER, PROGRAMS, TRACED

HEADERS = {
    "include/outer_h": '#include "inner.h"\n',
    "include/inner_h": "__device__ inline float shaped(float x) { return x * x; }\n",
}
OTHER_PASS = (
    "tilelang.transform._ffi_api.AnnotateReadOnlyParams = "
    "tilelang.transform._ffi_api.ConfigIndexBitwidth"
)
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
    served = app.served(**NO_COMPILER)
    assert LOWERING not in served.printed
    assert own(served) == own(stock) != []


def test_a_shortcut_still_gives_its_host_source(tiles):
    tiles.edit("main.py", "idle = shift(512)", "print(shift(256).get_host_source())")
    assert "TVMFFI" in tiles.served().printed


def test_without_consent_the_cubin_still_serves(tiles):
    assert tiles.report["prune"]["candidates"] == 1
    assert not tiles.report["replay"]["uncaptured"]
    assert "a dry run cannot" not in str(tiles.report["replay"]["notes"])
    stock = tiles.stock()
    tiles.edit("main.py", "import torch\n", f"import torch\n{NO_TOOLKIT}")
    served = tiles.served(flags=["--on-miss", "error"])
    assert "is left unused" in served.printed
    assert own(served) == own(stock) != []


def test_each_change_is_named_and_is_a_miss_only_if_it_changes_the_code(tiles):
    tiles.edit("main.py", "idle = shift(512)", "")
    edit = "open('include/inner.h', 'a').write('int more;')"
    changes = {
        "none": "",
        "global": "os.environ['OFFSET'] = '2'",
        "variable": "os.environ['TL_SETTING'] = '2'",
        "nvcc": "os.environ['NVCC_APPEND_FLAGS'] = '-O1'",
        "pass": "tilelang.transform.Simplify = partial(tilelang.transform.Simplify, True)",
        "wrapper": "f = tilelang.transform.Simplify; tilelang.transform.Simplify = lambda: f()",
        "header": edit,
    }
    said = tiles.after_each("tilelang.language", changes)
    assert said["none"] == ""
    assert "from other source: the generated CUDA C++ differs" in said["global"]
    assert f"{TRACED}the variable TL_SETTING differs (shipped absent, now 2)" in said["variable"]
    assert "the variable NVCC_APPEND_FLAGS differs (shipped absent, now -O1)" in said["nvcc"]
    assert f"{TRACED}a global or a class of tilelang.transform differs" in said["pass"]
    assert "tilelang.transform.Simplify leads to __main__.<lambda>" in said["wrapper"]
    assert f"{TRACED}the header inner.h differs" in said["header"]
    assert "from other source: the header inner.h differs" in said["header"]
    assert "KernelMissingError" not in said["variable"] + said["wrapper"]


def test_a_shortcut_has_no_path_or_comment_and_serves_in_another_folder(tiles):
    """It was shipped in another folder, which its flags name in full."""
    assert not ABSOLUTE_PATH.search(code := tiles.host_code())
    assert b"shaped(" in code
    assert b"A remark" not in code
    printed = tiles.served(**NO_COMPILER).printed
    assert printed.count(LOWERING) == printed.count(TRACED) == 1
    assert f"{TRACED}the argument n differs (shipped 256, now 512)" in printed


def test_check_loads_with_no_compiler_and_fails_if_lowering_gives_other_code(tiles, monkeypatch):
    """No shortcut can tell one of TVM's compiled functions from another."""
    tiles.edit("main.py", "idle = shift(512)", "")
    tiles.edit("main.py", "out = shift", f"{OTHER_PASS}\nout = shift")
    report = tiles.json("check", "--host-code", status=1)
    assert (report["traced"], report["notes"], report["misses"]) == ([], [], [])
    assert ["gives other code" in each["message"] for each in report["changed"]] == [True]


def test_a_miss_log_rebuilds_a_kernel_or_names_the_call_and_what_it_lacks(tiles):
    tiles.edit("include/inner.h", "x * x", "x + x")
    tiles.edit("main.py", "idle = shift(512)", "")
    tiles.served(flags=["--host-code"], KBUNDLE_MISS_LOG="header.jsonl")
    tiles.edit("include/inner.h", "x + x", "x * x")
    logged = tiles.served(flags=["--host-code"], OFFSET="2", KBUNDLE_MISS_LOG="global.jsonl")
    tiles.json("replay")
    error = tiles.fails("prune", "--trace", "header.jsonl")
    assert "main.shift does not compile for that call" in error
    assert "include/inner.h, which is missing or differs on this machine" in error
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
