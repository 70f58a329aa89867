"""recipes/llm from cold to shipped: its rebuild time and its size. And the cost of opening."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import zstandard

from benchmarks.build import GEMM, alone
from benchmarks.report import Row, at_most, best_of, duration, faster
from benchmarks.workspace import RMSNORM, workspace
from kbundle.bundle.reader import Bundle
from kbundle.compiler.planning import BuildPlan
from kbundle.compiler.recipes import read_recipe
from tests.bundle import synthetic


def run() -> Iterator[Row]:
    with workspace() as space:
        cold = space.kbundle("build").seconds
        unchanged = min(space.kbundle("build").seconds for _ in range(5))
        demo = cold + space.kbundle("ship").seconds
        yield Row("Cold `ship` of llm", "", duration(demo), "", "at most 120 s", demo <= 120)
        yield faster("Build of llm with nothing changed, against cold", cold, unchanged, 50)
        yield _size(space.folder, "llm as shipped untuned")
    with workspace() as space:
        # What tuning leaves: a dozen winners of each family.
        rmsnorm = "keep = \"T == '__half' and THREADS >= 128 and ITEMS >= 4\"\n"
        gemm = "keep = \"T == '__half' and TRANS_B\"\n"
        space.recipe(RMSNORM + rmsnorm + GEMM + gemm)
        space.kbundle("ship")
        yield _size(space.folder, "a dozen each of RMSNorm and GEMM")
    yield _opening()


def _size(folder: Path, subject: str) -> Row:
    recipe = read_recipe(folder).complete({})
    bundle = Bundle(recipe.output)
    kept = {(v.candidate, v.target): v.function.symbol for v in bundle.variants()}
    # `--entry` keeps the file's other kernels out of the baseline too.
    singles = sum(
        len(zstandard.compress(alone(recipe, planned, [f"-Xptxas=--entry={symbol}"]), 19))
        for planned in BuildPlan(recipe).candidates
        if (symbol := kept.get((planned.candidate, planned.unit.target)))
    )
    ratio = singles / bundle.size
    what = f"Bytes, against single cubins at zstd 19: {subject}, {len(kept)} candidates"
    sizes = f"{singles:,}", f"{bundle.size:,}"
    return Row(what, *sizes, f"{ratio:.2f}x smaller", "3x smaller", ratio >= 3)


def _opening() -> Row:
    def read_one(path: Path, ordinal: int) -> None:
        bundle = Bundle(path)
        variant = bundle.variant("k", synthetic.TARGET, ordinal)
        assert variant is not None
        bundle.module(variant.module)

    with tempfile.TemporaryDirectory() as folder:
        readers = []
        for count in (100, 10_000):
            path = Path(folder, f"{count}.kbundle")
            path.write_bytes(synthetic.encode(synthetic.contents(count, size=4000), threads=2))
            # Both are as deep in a chain of modules as one can be.
            readers.append(partial(read_one, path, count // 14 * 7))
        small, large = best_of(200, *readers)
    return at_most("Open 10,000 candidates and read one, against 100", small, large, 3)
