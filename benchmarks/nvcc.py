"""Against what users run today: `nvcc -cubin` on each file, two at a time.

The nvcc is that of NVIDIA's wheel, so that it is of NVRTC's release, unless KBUNDLE_NVCC names one.
"""

import os
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda.pathfinder import find_nvidia_binary_utility

from benchmarks import plain_kernels
from benchmarks.report import Row, at_most, faster, seconds
from benchmarks.workspace import workspace
from kbundle.compiler.planning import BuildPlan
from kbundle.compiler.recipes import read_recipe
from kbundle.model.recipe.program import macro_text

ROUNDS = 3
WORKLOAD = """
import kbundle
kernels = kbundle.load("bench.kbundle")
for line in open("launched"):
    name, count = line.split()
    kernels[name](*[0] * int(count), grid=1, block=32)
"""


def run() -> Iterator[Row]:
    rounds = [_plain() for _ in range(ROUNDS)]
    nvcc, build, ship, again = map(min, zip(*rounds, strict=True))
    yield at_most("Cold `build`, ten files of plain kernels", nvcc, build, 0.9)
    yield at_most("Cold `ship` of the same", nvcc, ship, 1.1)
    yield faster("`ship` after one more kernel is launched, against cold", ship, again, 8)
    nvcc, build = map(min, zip(*(_llm() for _ in range(ROUNDS)), strict=True))
    yield at_most("Cold `build` of `recipes/llm`", nvcc, build, 0.8)


def _plain() -> tuple[float, float, float, float]:
    """The workload launches every twentieth kernel of each file, and then one more."""
    with workspace() as built, workspace() as shipped:
        for space in (built, shipped):
            files = plain_kernels.write(space.folder)
            tables = (f'kernels.{f[:-3]} = {{ source = "{f}", entry = "*" }}\n' for f in files)
            top = 'name = "bench"\ntargets = ["sm_90"]\nworkloads.main.run = "python main.py"\n'
            (space.folder / "kbundle.toml").write_text(top + "".join(tables))
        (shipped.folder / "main.py").write_text(WORKLOAD)
        launched = [(file, name) for file, names in files.items() for name in names[::20]]
        largest = next(iter(files))

        def ship(kernels: Sequence[tuple[str, str]]) -> float:
            lines = (f"{name} {_arity(shipped.folder / file, name)}\n" for file, name in kernels)
            (shipped.folder / "launched").write_text("".join(lines))
            return shipped.kbundle("ship", "-j2", "--strict").seconds

        return (
            _nvcc(built.folder, [["-arch=sm_90", file] for file in files]),
            built.kbundle("build", "-j2", "--strict").seconds,
            ship(launched),
            ship([*launched, (largest, files[largest][1])]),
        )


def _arity(file: Path, kernel: str) -> int:
    own = file.read_text().partition(f"KERNEL({kernel},")[2].partition(")")[0]
    return 3 + len(own.split(","))


def _llm() -> tuple[float, float]:
    """nvcc gets a file for each source, target and set of macros, with every instantiation."""
    with workspace() as space:
        units = BuildPlan(read_recipe(space.folder).complete({})).entries()
        commands = []
        for unit, entries in sorted(units.items(), key=lambda item: -len(item[1])):
            lines = [f'#include "{unit.program.source}"']
            lines += [f"template __global__ decltype({e}) {e};" for e in entries if "<" in e]
            (space.folder / (file := f"unit{len(commands)}.cu")).write_text("\n".join(lines))
            macros = [f"-D{name}={macro_text(value)}" for name, value in unit.constants.items()]
            commands.append([f"-arch={unit.target}", "-Iinclude", *macros, file])
        return _nvcc(space.folder, commands), space.kbundle("build", "-j2", "--strict").seconds


def _nvcc(folder: Path, commands: Sequence[Sequence[str]]) -> float:
    nvcc = os.environ.get("KBUNDLE_NVCC") or find_nvidia_binary_utility("nvcc") or "nvcc"

    def one(words: Sequence[str]) -> None:
        subprocess.run([nvcc, "-cubin", *words], cwd=folder, check=True)

    with ThreadPoolExecutor(2) as pool:
        return seconds(lambda: list(pool.map(one, commands)))
