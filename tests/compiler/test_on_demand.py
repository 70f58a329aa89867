"""A program that uses only `jit`."""

import sys
import threading
import warnings

import kbundle
from kbundle.compiler.jobs import Outcome
from tests import sample

SIZES = list(range(32, 32 * 13, 32))


def warm_each(project):
    with kbundle.dry_run("h100"):
        library = kbundle.jit(project.folder)
        for threads in SIZES:
            library["scale"].specialize(THREADS=threads).warm(kbundle.meta(8), 8)
    return library.stats.compiles


def test_a_warm_start_decodes_each_entry_once_and_the_cache_keeps_its_limit(
    project, cold_cache, monkeypatch
):
    sample.write(project).edit("kbundle.toml", "[128, 256]", str(SIZES))
    assert warm_each(project) == len(SIZES)
    decoded, decode = [], Outcome.from_bytes
    monkeypatch.setattr(Outcome, "from_bytes", lambda data: decoded.append(1) or decode(data))
    assert (warm_each(project), len(decoded)) == (0, len(SIZES))
    monkeypatch.setenv("KBUNDLE_CACHE_SIZE", "5 kB")
    project.edit("include/deep/two.h", "2", "3")
    warm_each(project)
    assert sum(path.stat().st_size for path in cold_cache.rglob("*") if path.is_file()) <= 5000


def test_first_lookups_on_many_threads_leave_the_warning_filters_alone(project):
    path = project / sample.write(project).json("build")["bundle"]
    before, interval = warnings.filters.copy(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(20):
            threads = [
                threading.Thread(target=lambda: kbundle.load(path)["scale"]) for _ in range(8)
            ]
            for step in (threading.Thread.start, threading.Thread.join):
                for thread in threads:
                    step(thread)
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == before
