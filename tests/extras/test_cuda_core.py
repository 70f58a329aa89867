"""cuda.core's buffers and streams, made by the real library on the driver double.

It keeps its devices for the life of the process, and the double resets between tests, so the
program runs in a process of its own.
"""

import os
import subprocess
import sys

from tests.double import environment
from tests.project import ROOT
from tests.runtime import probes

PROGRAM = """
import sys
import pytest
from cuda.core import Device
import kbundle
from tests.double import Double

double, kernels = Double.attach(), kbundle.load(sys.argv[1])
(device := Device(0)).set_current()
stream = device.create_stream()
buffer = device.allocate(256, stream=stream)
for _ in range(2):
    kernels["pointers"](buffer, buffer, buffer.handle, stream=stream)
kernels["scale"].specialize(T="int").prepare(buffer, 1.0, 64, stream=stream)()

assert len(double.launches) == 3
for launch in double.launches:
    assert (launch.integer(0), launch.stream) == (int(buffer.handle), int(stream.handle))
assert len(set(double.launches[0].arguments)) == 1
with pytest.raises(kbundle.ArgumentError, match="reads x.dtype, which the value passed for x"):
    kernels["scale"](buffer, 1.0, 64)
with kbundle.dry_run("h100"), pytest.raises(kbundle.DryRunError, match="real device memory"):
    kernels["pointers"](buffer, buffer, buffer.handle)
assert not double.violations
"""


def test_a_buffer_is_untyped_device_memory_and_a_stream_is_a_stream(shared_folder):
    command = [sys.executable, "-c", PROGRAM, probes.shipped(shared_folder) / "probes.kbundle"]
    variables = {**os.environ, **environment()}
    done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
