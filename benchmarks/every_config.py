"""The bytes of `benchmarks.capture`, with every config that the library's autotuners try.

It is a group of its own, since stock Triton takes minutes to compile them all.
"""

from collections.abc import Iterator

from benchmarks.capture import SHIP, TIMED, on_machine, project, smaller
from benchmarks.report import Row
from benchmarks.served import answer


def run() -> Iterator[Row]:
    with project() as folder:
        answer(folder, *SHIP)
        on_machine(folder, *TIMED, "--every-config", cache="every")
        yield smaller("Bytes, against Triton's cache as the library comes", folder, "every")
