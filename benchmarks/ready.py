"""How shipping a folder of cubins grows with the folder."""

from collections.abc import Iterator

from benchmarks.plain_nvrtc import compile_one
from benchmarks.report import Row, at_most, duration
from benchmarks.workspace import Cost, workspace

NAME = "gemm_bfloat16_tile128x128x64_stages4_cluster2x1_persistent_number_{:05}"
SOURCE = f"""
extern "C" __global__ void {NAME.format(0)}(float* x) {{
#pragma unroll
    for (int i = 0; i < 2000; ++i) x[i * i] = __sinf(x[i + 1] * i) + x[3 * i];
}}
"""
TABLES = """
[kernels.all]
source = "cubins/*.cubin"
entry = "*"

[workloads.main]
run = ["python", "main.py"]
"""
WORKLOAD = f"""
import kbundle
for number in range(0, 1000, 50):
    kbundle.load("bench.kbundle")[{NAME!r}.format(number)](None, grid=1, block=1)
"""


def run() -> Iterator[Row]:
    (small, _, _), (large, again, size) = _ship(1000), _ship(10_000)
    ratio = large.seconds / small.seconds
    yield Row(
        f"`ship` of 10,000 cubins ({size / 1e9:.1f} GB), against 1,000",
        *(f"{duration(cost.seconds)}, {cost.peak_bytes / 1e6:.0f} MB" for cost in (small, large)),
        result=f"{ratio:.1f}x time",
        target="at most 10x, under 1 GB",
        met=ratio <= 10 and large.peak_bytes < 1e9,
    )
    yield unchanged("10,000 cubins", large, again)


def unchanged(what: str, cold: Cost, again: Cost) -> Row:
    subject = f"CPU time: `ship` of {what} with nothing changed, against cold"
    return at_most(subject, cold.cpu_seconds, again.cpu_seconds, 0.1)


def _ship(count: int) -> tuple[Cost, Cost, int]:
    """The cubins are one real cubin under many names. Ships twice, and gives the folder's size."""
    with workspace() as space:
        (source := space.folder / "one.cu").write_text(SOURCE)
        image = compile_one(source, NAME.format(0), "sm_90", [])
        (space.folder / "cubins").mkdir()
        for name in map(NAME.format, range(count)):
            renamed = image.replace(NAME.format(0).encode(), name.encode())
            (space.folder / "cubins" / f"{name}.cubin").write_bytes(renamed)
        (space.folder / "main.py").write_text(WORKLOAD)
        space.recipe(TABLES)
        return space.kbundle("ship"), space.kbundle("ship"), count * len(image)
