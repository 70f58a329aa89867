import json
import shutil

import pytest

import kbundle
from kbundle.runtime.devices import driver
from tests.double import H100, environment
from tests.project import ROOT, Project
from tests.tuning import stage


class App(Project):
    def script(self, sizes):
        """Have the workload call `twice` at each size, with a part for each candidate."""
        return self.write({"script.json": json.dumps(sizes)})

    def add_target(self, target):
        self.edit("kbundle.toml", "targets = [", f'targets = ["{target}", ')

    def results(self):
        return json.loads((self / "tuning.json").read_text())["results"]

    def reasons(self):
        return {item["tune"]["V"]: item["reason"] for item in self.results()[0]["disqualified"]}

    def winners(self):
        return [(r["bucket"][0], r["winner"]["tune"]["V"]) for r in self.results()]

    def shipped(self):
        candidates = self.json("inspect", "app.kbundle")["candidates"]
        return sorted((item["target"], item["params"]["V"]) for item in candidates)

    def take_launches(self):
        """The size and candidate of the workload's launches since this was last called."""
        lines = (log := self / "launches.log").read_text().splitlines()
        log.unlink()
        return [tuple(map(int, line.split())) for line in lines]


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built"))
    project.write({"kbundle.toml": stage.RECIPE, "kernels.cu": stage.SOURCE}).run("build")
    return project.folder


@pytest.fixture
def app(_built, tmp_path, monkeypatch):
    """The project of stage.py, built."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    return App(shutil.copytree(_built, tmp_path / "app")).script({64: [40, 30, 10, 20]})


@pytest.fixture
def use_gpu(double, monkeypatch):
    """Gives this process and its workloads a GPU: an H100, until this is called with another."""

    def use(gpu):
        double.reset([gpu])
        driver.forget()
        for name, value in environment([gpu]).items():
            monkeypatch.setenv(name, value)

    use(H100)
    return use


@pytest.fixture
def tuned(app, double):
    """Gives a kernel that tunes in this process, with a part for each candidate."""

    def kernel(parts, name="twice"):
        double.on_launch = stage.Script(double, dict(enumerate(parts, 1)))
        return kbundle.jit(app.folder, tune=True)[name]

    return kernel
