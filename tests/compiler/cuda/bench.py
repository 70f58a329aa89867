"""Hands one source to a real worker, with no recipe or cache in between."""

import itertools
import textwrap
from contextlib import closing

import pytest

from kbundle.compiler.jobs import Job, Unit
from kbundle.compiler.pool import Pool
from kbundle.compiler.sources import Sources
from kbundle.model.recipe import Program
from kbundle.model.targets import Target

needs_nvcc = pytest.mark.nvcc
both_compilers = pytest.mark.parametrize(
    "compiler", ["nvrtc", pytest.param("nvcc", marks=needs_nvcc)]
)


class Bench:
    def __init__(self, folder):
        self._folders = (folder / str(number) for number in itertools.count())
        self._pool = Pool(1)

    def __call__(
        self,
        source,
        *entries,
        target="sm_90",
        macros=None,
        headers=None,
        symbols=None,
        describe=False,
        compiler="nvrtc",
        **program,
    ):
        folder = next(self._folders)
        for name, text in {"k.cu": source, **(headers or {})}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
        described = Program("k.cu", "", "cuda", compiler=compiler, **program)
        unit = Unit(described, macros or {}, Target.parse(target))
        sources = Sources(folder)
        while True:
            job = Job(unit, entries, sources.snapshot(described), symbols, describe)
            if not sources.extend_snapshot(job, outcome := self._pool.submit(job).result()):
                return outcome

    def close(self):
        self._pool.close()


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    with closing(Bench(tmp_path_factory.mktemp("bench"))) as opened:
        yield opened
