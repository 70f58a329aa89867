"""What the tests of Triton and cuTile share."""

import os
import pickle
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest

from kbundle.binaries.cubin import Cubin
from kbundle.bundle.reader import Bundle
from kbundle.compiler.pool import Pool
from kbundle.compiler.recipes import read_recipe
from kbundle.model.errors import Error
from kbundle.model.targets import Target
from kbundle.pipeline.build import build
from tests.double import environment
from tests.project import ROOT


class OneWorker:
    """Builds every project in the same worker process, which imports each compiler once."""

    size = 1

    def __init__(self, pool):
        self.submit = pool.submit

    def build(self, project, **options):
        return build(read_recipe(project.folder), workers=self, **options)

    def bundle(self, project):
        report = self.build(project)
        assert not report.failed, report.failed[0].message
        return report.bundle

    def complaint(self, project):
        """The error that ends the build, or else its first rejection."""
        try:
            message = self.build(project).failed[0].message
        except Error as error:
            message = str(error)
        assert "Traceback" not in message
        assert "/proc/" not in message
        return message


@pytest.fixture(scope="module")
def worker():
    with closing(Pool(1)) as pool:
        yield OneWorker(pool)


def function(bundle, kernel, target="sm_80"):
    """What the build recorded of a kernel's first candidate."""
    return Bundle(bundle).variant(kernel, Target.parse(target), 0).function


def on_double(project, script, gpu):
    """Run a script in a process whose driver is the double, and return its `result`."""
    prologue = "import kbundle, pickle\nfrom tests.double import Double\ndouble = Double.attach()\n"
    epilogue = "\nopen('result', 'wb').write(pickle.dumps(result))\n"
    project.write({"script.py": (prologue + textwrap.dedent(script) + epilogue).encode()})
    variables = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "TRITON_CACHE_DIR": str(project / "own-cache"),
        "CUDA_TILE_CACHE_DIR": "off",
    }
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=project.folder,
        env={**os.environ, **environment([gpu]), **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return pickle.loads((project / "result").read_bytes())


def shape(launch):
    return launch.grid, launch.block, launch.shared, launch.cluster, launch.cooperative


def machine_code(launch):
    return Cubin(launch.cubin).function(launch.function, ()).code
