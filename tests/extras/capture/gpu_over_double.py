"""Runs the CUDA build of torch over the driver double, and gives its addresses lasting names."""

import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy

from kbundle.dryrun import errors, libraries

_made_before = []
"""For each launch, how many allocations torch had made."""


def start(double, folder):
    # A served program has no tools, but `ldd` is what finds the libraries to stand in for.
    with mock.patch.dict(os.environ, PATH=os.defpath):
        libraries.load_for(Path(find_spec("torch").origin).parent)
    import torch

    from kbundle.dryrun import values

    errors.reads_zeros = True
    values.install(folder)
    torch.cuda.memory._record_memory_history(context=None)
    double.on_launch = lambda _: _made_before.append(_count())


def renamed(launches):
    """The launches, with each address in torch's memory given as `name_of` does."""
    allocations, streams = _allocations(), {0: 0}
    for launch, count in zip(launches, _made_before, strict=True):
        arguments = [_renamed(argument, allocations[:count]) for argument in launch.arguments]
        stream = streams.setdefault(launch.stream, len(streams))
        yield replace(launch, arguments=arguments, stream=stream)


def name_of(address, allocations=None):
    """The number of its allocation and the offset into that, which are the same in every run."""
    known = list(enumerate(_allocations() if allocations is None else allocations))
    for number, span in reversed(known):
        if address in span:
            return (1 << 60) + (number << 32) + address - span.start
    return address


def _renamed(argument, allocations):
    if len(argument) % 8:
        return argument
    words = numpy.frombuffer(argument, numpy.uint64).tolist()
    return b"".join(name_of(word, allocations).to_bytes(8, "little") for word in words)


def _count():
    return sys.modules["torch"].cuda.memory_stats(0)["allocation.all.allocated"]


def _allocations():
    (trace,) = sys.modules["torch"].cuda.memory._snapshot()["device_traces"]
    made = (event for event in trace if event["action"] == "alloc")
    return [range(event["addr"], event["addr"] + event["size"]) for event in made]
