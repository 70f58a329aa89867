"""Releases that kbundle is not tested with. Each is the installed one under another number."""

import pytest

from tests.extras.dsl.conftest import PROGRAMS
from tests.extras.dsl.test_cute import HELPER, ROUTES
from tests.extras.dsl.test_tilelang import HEADERS, LOWERING, own

RENUMBER = """
import sys
from kbundle.hooks.watching import _Watcher

def renumber(name, has_run):
    if has_run:
        module = sys.modules[name]
        module.__version__ = {version!r}
        {change}

# The last watcher is the first to learn that a module has run.
last = max(n for n, each in enumerate(sys.meta_path) if hasattr(each, "watches_for_kbundle"))
sys.meta_path.insert(last + 1, _Watcher({modules!r}, renumber))
"""


def under(version, modules, main, change=""):
    return RENUMBER.format(version=version, modules=modules, change=change) + main


def test_one_that_is_only_imported_is_not_mentioned(app):
    main = under("0.0.1", ("cutlass", "tilelang"), "import cutlass.cute, tilelang")
    said = app.capture({"main.py": main}).fails("replay")
    assert "launched nothing" in said
    assert "CuTe" not in said
    assert "TileLang" not in said


def test_a_later_one_is_captured_with_a_note(app):
    app.of(ROUTES, helper_py=HELPER).write(
        {"main.py": under("4.99", ("cutlass",), ROUTES.read_text())}
    )
    report = app.json("replay")
    assert report["candidates"] == 3
    assert "This is CuTe DSL 4.99. kbundle is tested with" in " ".join(report["notes"])


@pytest.mark.parametrize(
    ("version", "change", "cause"),
    [
        ("4.1", "", "this is CuTe DSL 4.1, and kbundle supports"),
        ("4.99", "del module.base_dsl.compiler.CompileCallable", "a name that has gone"),
        ("4.99", "del module.base_dsl.compiler.CompileOptions.dump_ptx_path", "dump_ptx_path"),
    ],
    ids=["earlier", "refused", "refused-at-a-compile"],
)
def test_cute_that_cannot_be_captured_is_named_and_its_launches_are_dropped(
    app, version, change, cause
):
    main = under(version, ("cutlass",), ROUTES.read_text(), change)
    app.of(ROUTES, helper_py=HELPER).write({"main.py": main})
    said = " ".join(
        app.run(
            "replay", "--tolerate", "readback", "--", "python", "main.py", "read", status=1
        ).output.split()
    )
    assert "leaves out main.scale, so production still compiles" in said
    assert cause in said
    assert "launched nothing" in said
    assert said.count("DryRunError") == 3


def test_tilelang_that_cannot_be_captured_is_served_by_the_stand_in_nvcc(app):
    main = (tiles := PROGRAMS / "tiles.py").read_text().replace("idle = shift(512)", "")
    app.of(tiles, **HEADERS).write({"main.py": under("0.1.1", ("tilelang",), main)})
    report = app.json("replay")
    assert not report["uncaptured"]
    assert "What TileLang builds with nvcc ships" in " ".join(report["notes"])
    app.json("prune")
    served = app.served(CUDA_HOME="/nonexistent", KBUNDLE_NVCC="")
    assert LOWERING in served.printed
    assert own(served)
