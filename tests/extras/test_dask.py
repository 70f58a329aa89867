"""A real scheduler and real workers, on loopback."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
from distributed import Client

from tests import sample
from tests.project import Project

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
OTHER_NVRTC = """
from kbundle.compiler.cuda import toolkit
toolkit.find_nvrtc().toolchain["nvrtc"] = "0.1"
"""
NO_KBUNDLE = "import sys; sys.modules['kbundle'] = None"
DIES_ON_ITS_FIRST_JOB = """
import os, signal
from kbundle.compiler.pool import Pool
Pool.run = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
"""


class Cluster:
    def __init__(self, folder):
        self._folder, self._processes = folder, []
        file = folder / "scheduler.json"
        self._start("scheduler", "--port", "0", "--scheduler-file", file, preload=NO_KBUNDLE)
        while not (file.exists() and file.read_text().endswith("}")):
            assert self._processes[0].poll() is None
            time.sleep(0.05)
        self.address = json.loads(file.read_text())["address"]

    def add(self, **preloads):
        for name, preload in preloads.items():
            options = ["--name", name, "--nthreads", "1", "--no-nanny"]
            self._start("worker", self.address, *options, preload=preload)
        with Client(self.address) as client:
            client.wait_for_workers(len(self._processes) - 1, timeout=120)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def _start(self, *words, preload):
        (home := self._folder / str(len(self._processes))).mkdir()
        (home / "preload.py").write_text(preload)
        command = [sys.executable, "-m", "dask", *words, *LOOPBACK, "--preload", "preload.py"]
        env = {**os.environ, "KBUNDLE_CACHE": str(home / "cache"), "TMPDIR": str(home)}
        self._processes.append(
            subprocess.Popen(command, cwd=home, env=env, stderr=subprocess.DEVNULL)
        )


@pytest.fixture
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.stop()


def test_a_cluster_ships_the_same_bytes_as_one_machine(cluster, project, tmp_path, monkeypatch):
    blind = f"""
import sys
def refuse(event, args):
    if event == "open" and str(args[0]).startswith({str(project.folder)!r}):
        raise PermissionError(args[0])
sys.addaudithook(refuse)
"""
    cluster.add(one=blind, two=blind)
    monkeypatch.setenv("KBUNDLE_CACHE", str(tmp_path / "remote"))
    assert (
        sample.write(project).json("ship", "--scheduler", cluster.address)["build"]["compiled"] == 5
    )
    assert project.json("build")["compiled"] == 0
    monkeypatch.setenv("KBUNDLE_CACHE", str(tmp_path / "local"))
    (local := sample.write(Project(tmp_path / "here"))).run("ship")
    assert (local / sample.BUNDLE).read_bytes() == (project / sample.BUNDLE).read_bytes()


def test_unsuitable_workers_are_refused_by_name_and_the_rest_carry_on(cluster, project, cold_cache):
    cluster.add(older=OTHER_NVRTC, bare=NO_KBUNDLE)
    error = sample.write(project).fails("build", "--scheduler", cluster.address)
    assert "Worker older is refused: it has nvrtc 0.1, and this machine has 1" in error
    assert "Worker bare is refused: it lacks this release of kbundle" in error
    cluster.add(good="")
    assert project.json("build", "--scheduler", cluster.address)["compiled"] == 5


def test_a_lost_worker_costs_only_its_batch(cluster, project, cold_cache):
    cluster.add(doomed=DIES_ON_ITS_FIRST_JOB, good="")
    result = sample.write(project).run("build", "--json", "--scheduler", cluster.address)
    assert json.loads(result.stdout)["compiled"] == 5
    assert result.stderr.count("Worker doomed was lost") == 1
    assert "crashed" not in result.stderr


def test_an_absent_scheduler_is_a_clear_error(project, monkeypatch):
    monkeypatch.setattr("kbundle.compiler.cluster._CONNECT_TIMEOUT", 1)
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistened.getsockname()[1]}"
        assert f"Cannot reach a Dask scheduler at {address}" in sample.write(project).fails(
            "build", "--scheduler", address
        )
