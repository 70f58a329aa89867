import os
import signal
from concurrent.futures import Future
from contextlib import closing

import psutil
import pytest

from kbundle import CompileError
from kbundle.compiler.jobs import CrashError
from kbundle.compiler.pool import Pool
from kbundle.compiler.recipes import read_recipe
from kbundle.pipeline.build import build
from tests import sample


class Watched(Pool):
    """Real workers, with a log of their jobs and a way to make some of those crash."""

    def __init__(self, size=1, crashes=lambda job: False):
        super().__init__(size)
        self.jobs, self._crashes = [], crashes

    def submit(self, job):
        self.jobs.append(job.entries)
        if not self._crashes(job):
            return super().submit(job)
        (future := Future()).set_exception(CrashError("it was killed by signal 11"))
        return future


@pytest.fixture
def run(project, cold_cache):
    sample.write(project)

    def run(pool):
        with closing(pool):
            return build(read_recipe(project.folder), workers=pool)

    return run


def test_one_worker_compiles_a_whole_source_in_one_program(run):
    run(pool := Watched(1))
    assert [len(entries) for entries in pool.jobs] == [5]


def test_every_worker_gets_an_even_share(run, project):
    project.edit("kbundle.toml", "[128, 256]", str(list(range(32, 32 * 11, 32))))
    run(pool := Watched(3))
    assert [len(entries) for entries in pool.jobs] == [7, 7, 7]


def test_a_parameter_outside_the_entry_is_a_macro(run, project):
    project.edit("kbundle.toml", "grid = 1", "grid = 1\nparams = { BAD = [false, true] }")
    project.edit("kernels.cu", "template", "#if BAD\n#error bad macro\n#endif\ntemplate")
    (rejection,) = run(Watched()).failed
    assert (rejection.params, "bad macro" in rejection.message) == ({"BAD": True}, True)


def test_a_crash_that_recurs_alone_fails_the_build_and_is_not_cached(run):
    culprit = "scale<int, 256>"
    pool = Watched(crashes=lambda job: culprit in job.entries)
    with pytest.raises(
        CompileError, match=r"crashed twice on scale<int, 256> for sm_90.*signal 11"
    ):
        run(pool)
    assert (culprit,) in pool.jobs
    report = run(pool := Watched())
    assert report.failed == []
    assert culprit in pool.jobs[0]


def test_a_killed_worker_costs_a_retry_and_nothing_else(run):
    class Killing(Watched):
        def _start(self):
            worker = super()._start()
            if len(self.jobs) == 1:
                os.kill(worker._process.pid, signal.SIGKILL)
            return worker

    report = run(pool := Killing())
    assert (report.compiled, report.failed, len(pool.jobs)) == (5, [], 3)


def test_a_build_with_nothing_to_do_starts_no_process(run):
    run(Watched())
    with closing(Watched()) as pool:
        assert (run(pool).cached, pool.jobs, pool._group) == (5, [], None)


def test_no_worker_outlives_a_build(run):
    before = set(psutil.Process().children(recursive=True))
    run(Watched(2))
    assert set(psutil.Process().children(recursive=True)) <= before


def test_kernels_that_write_a_variable_end_in_one_module_even_from_the_cache(run, project):
    project.edit("kernels.cu", "template", "__device__ int calls;\ntemplate")
    project.edit("kernels.cu", "*= FACTOR;", "*= atomicAdd(&calls, 1);")
    for expected in (5, 0):
        assert run(Watched(2)).compiled == expected
        assert project.json("inspect", sample.BUILD)["modules"] == 1
