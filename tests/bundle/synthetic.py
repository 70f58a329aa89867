"""Bundles of made-up modules, which need no compiler."""

import io
import random

from kbundle.bundle.format import Origin
from kbundle.bundle.writer import Contents, write_bundle
from kbundle.model.candidates import Axis, Space
from kbundle.model.catalog import Family
from kbundle.model.code import Function, Module, Parameter, Variable, Variant
from kbundle.model.rules import Rules
from kbundle.model.targets import Target

TARGET = Target(90)


def contents(count, size=40):
    """One kernel, with a module for each candidate. Modules differ only in their last bytes."""
    axes = Axis.of("M", range(-(-count // 100))), Axis.of("N", range(min(count, 100)))
    rules = Rules("k", (TARGET,), tune=Space(axes))
    common = random.Random(0).randbytes(size)
    function = Function("k", (Parameter("pointer", "float*", 0, 8, "float32"),), "00", 16, 8)
    return Contents(
        name="synthetic",
        pruned=True,
        origin=Origin({"nvrtc": "13.0"}),
        families=[Family(rules)],
        variants=[Variant(rules.candidate(n), n, TARGET, function, n) for n in range(count)],
        modules=[Module(common + b"%d" % n, 13, (Variable("v", "v", 4),)) for n in range(count)],
        kinds=["k.cu"] * count,
    )


def encode(contents, threads=1):
    file = io.BytesIO()
    write_bundle(file, contents, threads)
    return file.getvalue()
