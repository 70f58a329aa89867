"""PTX and cubins that Triton and cuTile make, launched as their own launchers do."""

import subprocess
import sys

import pytest

from kbundle.binaries.cubin import Cubin
from tests.double import H100
from tests.extras.languages import on_double

KERNELS = """
import cuda.tile as ct
import triton
import triton.language as tl

@triton.jit
def scale(x, n, a, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.exp(tl.load(x + at, at < n)) * a, at < n)

@ct.kernel
def double(x, a):
    ct.store(x, (ct.bid(0),), ct.load(x, (ct.bid(0),), (64,)) * a)
"""
EXPORT = """
from pathlib import Path
import cuda.tile as ct
import triton
from cuda.tile import compilation
from triton.backends.compiler import GPUTarget
import k

types = {"x": "*fp32", "n": "i32", "a": "fp32", "BLOCK": "constexpr"}
for block in (256, 512):
    source = triton.compiler.ASTSource(k.scale, types, {"BLOCK": block})
    made = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm
    Path(f"scale_{block}.ptx").write_text(made["ptx"])
    Path(f"scale_{block}.cubin").write_bytes(made["cubin"])

array = compilation.ArrayConstraint(
    ct.float32, 1, index_dtype=ct.int32, stride_lower_bound_incl=0, alias_groups=(),
    may_alias_internally=False,
)
convention = compilation.CallingConvention.cutile_python_v1()
signature = compilation.KernelSignature([array, compilation.ScalarConstraint(ct.float32)], convention)
compilation.export_kernel(
    k.double, [signature.with_symbol("double")], "tiles.cubin", gpu_code="sm_90",
    output_format="cubin", debug_info="none",
)
"""  # noqa: E501
RECIPE = """
targets = ["sm_90"]
[kernels.scale]
source = "scale_{BLOCK}.SUFFIX"
entry = "scale"
signature = { x = "*fp32", n = "i32", a = "fp32", scratch = "null", profile = "null" }
params = { BLOCK = [256, 512] }
grid = "cdiv(n, BLOCK)"
keep = "BLOCK == 512"
[kernels.tiles]
source = "tiles.cubin"
entry = "double"
keep = true
"""
BOTH_LAUNCHERS = """
import cuda.tile as ct
import numpy as np
from cuda.bindings import driver as cu
import k

x = kbundle.empty(1024, "float32")
ct.launch(0, (16,), k.double, (x, 0.5))
library = kbundle.load("kernels.kbundle")
tiles = library["tiles"]
tiles(x, np.int32(1024), np.int32(1), np.float32(0.5), grid=16)
library["scale"].specialize(BLOCK=512)(x, 1000, 0.5)
cu.cuCtxSynchronize()
result = double.launches, double.violations, x.address
"""


@pytest.mark.parametrize("suffix", ["ptx", "cubin"])
def test_other_compilers_code_ships_and_launches(project, suffix):
    recipe = RECIPE.replace("SUFFIX", suffix)
    project.write({"k.py": KERNELS, "export.py": EXPORT, "kbundle.toml": recipe})
    subprocess.run([sys.executable, "export.py"], cwd=project.folder, check=True)
    project.run("ship", "--strict")

    (theirs, ours, scale), violations, address = on_double(project, BOTH_LAUNCHERS, H100)
    assert violations == []
    assert ours.cubin == (project / "tiles.cubin").read_bytes()
    assert (ours.grid, ours.block, ours.arguments) == (theirs.grid, theirs.block, theirs.arguments)
    assert (scale.grid, scale.block) == ((2, 1, 1), (128, 1, 1))
    assert [scale.integer(n) for n in range(5)] == [address, 1000, 0x3F000000, 0, 0]
    assert str(Cubin(scale.cubin).target) == "sm_90a"
    assert (scale.cubin == (project / "scale_512.cubin").read_bytes()) == (suffix == "cubin")
