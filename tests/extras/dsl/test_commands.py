"""The commands and keys that every JIT has, on CuTe DSL's and TileLang's kernels."""

import shutil

import pytest

from tests.extras.dsl.conftest import PROGRAMS
from tests.extras.dsl.test_cute import HELPER, ROUTES
from tests.extras.dsl.test_tilelang import HEADERS

TRITON = """
import triton
import triton.language as tl

@triton.jit
def fill(x):
    tl.store(x, 1.0)

fill[(1,)](torch.ones(1, device="cuda"))
"""
EACH_JIT = pytest.mark.parametrize(
    ("main", "files", "kernel", "count"),
    [
        pytest.param(ROUTES, {"helper_py": HELPER}, "main.scale", 3, id="cute"),
        pytest.param(PROGRAMS / "tiles.py", HEADERS, "main.shift", 1, id="tilelang"),
    ],
)


@EACH_JIT
def test_inspect_why_and_diff_name_the_kernel(app, main, files, kernel, count):
    app.of(main, **files).json("ship")
    listed = app.json("inspect", "app.kbundle")["candidates"]
    assert [each["kernel"] for each in listed] == [kernel] * count
    explained = app.json("why", "app.kbundle", kernel)["candidates"]
    assert [each["kept_by"] for each in explained] == [["main on h100"]] * count
    shutil.copy(app / "app.kbundle", app / "old.kbundle")
    app.edit("main.py", '"OFFSET", 1', '"OFFSET", 2')
    app.json("ship")
    changes = app.json("diff", "old.kbundle", "app.kbundle")
    assert [len(changes[kind]) for kind in ("added", "dropped", "recompiled")] == [0, 0, count]


@EACH_JIT
def test_a_skipped_kernel_is_left_to_its_jit(app, main, files, kernel, count):
    app.of(main, f'host_code = true\nskip = ["{kernel}"]', **files)
    app.write({"main.py": main.read_text() + TRITON})
    assert f"{kernel} to a JIT" in " ".join(app.json("ship")["replay"]["notes"])
    assert [each["kernel"] for each in app.json("inspect", "app.kbundle")["candidates"]] == [
        "main.fill"
    ]
    assert app.served().launches == app.stock().launches != []
