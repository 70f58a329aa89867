"""Ships three kernels out of flashinfer-cubin 0.6.13, which must be on Python's path."""

import importlib.metadata
import sys
from collections.abc import Iterator

from benchmarks.ready import unchanged
from benchmarks.report import Row
from benchmarks.workspace import workspace
from kbundle.bundle.reader import Bundle

VERSION = "0.6.13"
RECIPE = """
name = "bench"
targets = ["sm_100", "sm_103"]
kernels.all = { source = "cubins/**/*.cubin", entry = "*" }
workloads.main.run = ["python", "main.py"]
"""
WORKLOAD = """
import kbundle
kernels = kbundle.load("bench.kbundle")
for name in (
    "OBfloat16H256PackedQkvSlidingOrChunkedCausalVarSeqQ128Kv128PersistentContext",
    "OFp16H64PagedKvCausalP32VarSeqQ8Kv128PersistentSwapsAbForGen",
    "OE4m3H128PagedKvDensePagedVarSeqSkipsSoftmaxQ128Kv128PersistentContext",
):
    kernels[f"fmhaSm100fKernel_QkvE4m3{name}"](bytes(1280), grid=1, block=128)
"""


def run() -> Iterator[Row]:
    package = next(iter(importlib.metadata.distributions(name="flashinfer-cubin")), None)
    if package is None or package.version != VERSION:
        print(f"flashinfer is skipped: it needs flashinfer-cubin {VERSION}.", file=sys.stderr)
        return
    with workspace() as space:
        (space.folder / "cubins").symlink_to(str(package.locate_file("flashinfer_cubin/cubins")))
        (space.folder / "main.py").write_text(WORKLOAD)
        (space.folder / "kbundle.toml").write_text(RECIPE)
        cold = space.kbundle("ship")
        yield unchanged("flashinfer-cubin", cold, space.kbundle("ship"))
        bundle = Bundle(space.folder / "bench.kbundle")
        code = sum(part.stored for part in bundle.parts().values())
        built = sum(family.built for family in bundle.families())
        yield Row(
            f"Bytes: 3 of its {built:,} candidates, against their compressed cubins",
            f"{code:,}",
            f"{bundle.size:,}",
            f"{bundle.size / code:.2f}x",
            "under 80 kB",
            bundle.size < 80_000,
        )
