"""Runs each group of scenarios in a process of its own, since a dry run of torch never ends.

A scenario is a function of a test module that is marked with a `Group`. The process starts the dry
run, imports that module, and calls those that pytest has selected, in order. Each then reports as
one test, which needs torch's CUDA build.
"""

import faulthandler
import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


note_write = None
"""What the dry run in this process is told of a kernel's writes."""


def start(device="h100", zeros=False, gpus=1, shared=None):
    from kbundle.dryrun.start import DryRun
    from kbundle.model.devices import find_device

    global note_write
    dry_run = DryRun(find_device(device), gpus, zeros, Path(shared or ".").absolute())
    if "torch" not in sys.modules:
        dry_run.before_torch()
        assert not dry_run.load_error, dry_run.load_error
    importlib.import_module("torch")
    note_write = partial(dry_run.after_torch(), const=False)


def has_cuda_build():
    return Path(find_spec("torch").origin).with_name("lib").joinpath("libtorch_cuda.so").exists()


needs_cuda_build = pytest.mark.cuda_build
"""`make test-torch` runs the tests that have this mark, and `make test-extras` runs the rest."""


def python(*args):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Group:
    def __init__(self, **options):
        self.options, self.scenarios, self.failures = options, {}, None

    def __call__(self, scenario):
        def test(request):
            if self.failures is None:
                self.failures = self._run_apart(scenario.__globals__, request.session.items)
            failure = self.failures.get(scenario.__name__, self.failures.get("crash"))
            if failure:
                pytest.fail(failure, pytrace=False)

        test.group, self.scenarios[scenario.__name__] = self, scenario
        return needs_cuda_build(test)

    def _run_apart(self, namespace, items):
        name = next(name for name, value in namespace.items() if value is self)
        module = ".".join(Path(namespace["__file__"]).relative_to(ROOT).with_suffix("").parts)
        chosen = [
            item.name
            for item in items
            if getattr(item.obj, "group", None) is self
            and not any(mark.args[0] for mark in item.iter_markers("skipif"))
        ]
        with tempfile.NamedTemporaryFile("r") as report:
            crash = None
            try:
                python(
                    "-m", __name__, json.dumps([self.options, module, name, chosen]), report.name
                )
            except AssertionError as error:
                crash = str(error)
            return {"crash": crash} | dict(map(json.loads, report))


def main(order, report):
    options, module, name, chosen = json.loads(order)
    importlib.import_module(f"{__package__}.scenarios").start(**options)
    group = getattr(importlib.import_module(module), name)
    faulthandler.enable()
    for scenario in chosen:
        faulthandler.dump_traceback_later(200, exit=True)
        try:
            failure = group.scenarios[scenario]()
        except BaseException:
            failure = traceback.format_exc()
        with open(report, "a") as file:
            print(json.dumps([scenario, failure]), file=file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(
            *sys.argv[1:],
        )
