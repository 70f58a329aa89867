"""Bundles of format version 3, which `kbundle ship` wrote at commit 39a335e."""

import shutil

from tests.extras.dsl.conftest import NO_COMPILER, TRACED, App
from tests.extras.dsl.test_tilelang import LOWERING, NO_TOOLKIT
from tests.project import ROOT


def copy_of(name, tmp_path):
    return App(shutil.copytree(ROOT / "tests/formats/v3" / name, tmp_path / name))


def test_cute_kernels_serve_and_their_shortcuts_are_traced_after_one_warning(tmp_path):
    served = copy_of("cute", tmp_path).served()
    assert (served.compiled, served.traced) == (False, {"__main__", "quack.rmsnorm"})
    assert sum(launch.name.startswith("kernel_cutlass") for launch in served.launches) == 2
    assert served.printed.count(TRACED) == served.printed.count("Run `kbundle ship` again") == 1


def test_a_tilelang_kernel_serves_with_no_lowering_and_no_compiler(tmp_path):
    app = copy_of("tilelang", tmp_path)
    app.edit("main.py", "import torch\n", f"import torch\n{NO_TOOLKIT}")
    served = app.served(**NO_COMPILER)
    assert [launch.name for launch in served.launches] == ["main_kernel"]
    assert LOWERING not in served.printed
    assert TRACED not in served.printed
