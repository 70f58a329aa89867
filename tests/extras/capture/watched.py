"""Runs a script over the driver double, and writes what was launched and what it returned.

    python -m tests.extras.capture.watched OUTPUT SCRIPT

A script that imports torch needs its CUDA build, which then runs over the double too.
"""

import os
import pickle
import runpy
import sys
from pathlib import Path

from kbundle.binaries.cubin import Cubin
from tests.double import Double
from tests.extras.capture import gpu_over_double


class NoTorch:
    """Stock Triton would import it, and find that it has no GPU."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch":
            raise ModuleNotFoundError(name)


def main(output, script, *words):
    double = Double.attach()
    if has_torch := "import torch" in Path(script).read_text():
        gpu_over_double.start(double, Path(output).parent)
    else:
        sys.meta_path.insert(0, NoTorch)
    sys.argv, sys.path[0] = [script, *words], os.path.dirname(os.path.abspath(script))
    scope = runpy.run_path(script, run_name="__main__")
    codes = {}
    launches = []
    for launch in gpu_over_double.renamed(double.launches) if has_torch else double.launches:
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
