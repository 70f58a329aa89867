"""Splits the entries that must be compiled into jobs, so that all workers end together."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from kbundle.compiler.jobs import Job

MAX_BATCH = 64
"""The most entries in a job: enough to amortize the headers, and little to lose to Ctrl-C."""
MIN_ASSEMBLY = 100_000
"""The fewest bytes of PTX that are worth a separate job and module."""


def can_split(entries: Iterable[str]) -> bool:
    """Whether splitting these entries into several jobs saves work.

    Only templates can be compiled apart. Any other kernel is compiled whenever its file is.
    """
    return any("<" in entry for entry in entries)


def batches(whole: Sequence[Job], workers: int) -> list[Job]:
    """Split `whole`, which has one job for each unit, into batches. The longest come first."""
    compiles = _compiles([job for job in whole if not job.translated], workers)
    assemblies = _assemblies([job for job in whole if job.translated], workers)
    return [
        *sorted(compiles, key=lambda job: -len(job.entries)),
        *sorted(assemblies, key=lambda job: -_ptx_bytes(job)),
    ]


def _compiles(whole: Sequence[Job], workers: int) -> Iterator[Job]:
    if not (total := sum(len(job.entries) for job in whole)):
        return
    rounds = math.ceil(total / (workers * MAX_BATCH))
    size = math.ceil(total / (workers * rounds))
    for job in whole:
        yield from _deal(job, math.ceil(len(job.entries) / size) if can_split(job.entries) else 1)


def _assemblies(whole: Sequence[Job], workers: int) -> Iterator[Job]:
    share = max(sum(map(_ptx_bytes, whole)) / workers, MIN_ASSEMBLY)
    for job in whole:
        yield from _deal(job, min(math.ceil(_ptx_bytes(job) / share), len(job.entries)))


def _ptx_bytes(job: Job) -> float:
    assert job.translated
    assert job.translated.translation
    translation = job.translated.translation
    return len(translation.ptx) * len(job.entries) / len(translation.symbols)


def _deal(job: Job, count: int) -> Iterator[Job]:
    # Neighbouring entries cost about the same, so dealing them round-robin evens the batches.
    return (replace(job, entries=job.entries[start::count]) for start in range(count))
