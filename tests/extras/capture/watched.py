"""Runs a script over the driver double, and writes what was launched and what it returned.

    python -m tests.extras.capture.watched OUTPUT SCRIPT

A script that imports torch needs its CUDA build, which then runs over the double too. Its
addresses differ from run to run, so `strict_launches` writes its launches, to OUTPUT.torch.
"""

import os
import pickle
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from kbundle.binaries.cubin import Cubin
from kbundle.dryrun import errors, libraries
from tests.double import Double
from tests.extras.cuda_build import strict_launches


class NoTorch:
    """Stock Triton would import it, and find that it has no GPU."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch":
            raise ModuleNotFoundError(name)


def start_torch(log):
    # A served program has no tools, but `ldd` is what finds the libraries to stand in for.
    with mock.patch.dict(os.environ, PATH=os.defpath):
        libraries.load_for(Path(find_spec("torch").origin).parent)
    from kbundle.dryrun import values

    errors.reads_zeros = True
    values.install(log.parent)
    strict_launches.watch(log)


def main(output, script, *words):
    double = Double.attach()
    if has_torch := "import torch" in Path(script).read_text():
        start_torch(Path(f"{output}.torch"))
    else:
        sys.meta_path.insert(0, NoTorch)
    sys.argv, sys.path[0] = [script, *words], os.path.dirname(os.path.abspath(script))
    scope = runpy.run_path(script, run_name="__main__")
    codes = {}
    launches = []
    for launch in () if has_torch else double.launches:
        if launch.library not in codes:
            codes[launch.library] = Cubin(launch.cubin).function(launch.function, ())
        shape = launch.grid, launch.block, launch.shared, launch.cluster, launch.stream
        flags = launch.cooperative, launch.dependent
        launches.append(
            (launch.function, codes[launch.library].code, shape, flags, launch.arguments)
        )
    # Stock Triton unloads a collected kernel without waiting for it.
    assert not double.violations or "KBUNDLE_SERVE" not in os.environ, double.violations
    Path(output).write_bytes(pickle.dumps((launches, scope.get("result"))))


if __name__ == "__main__":
    main(*sys.argv[1:])
