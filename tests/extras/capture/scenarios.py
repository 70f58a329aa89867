"""Runs each group of scenarios in a process of its own, since a dry run of torch never ends.

A scenario is a function of a test module that is marked with a `Group`. The process imports that
module, starts the dry run, and calls them in order. Each then reports as one test.
"""

import faulthandler
import importlib
import json
import os
import subprocess
import sys
import tempfile
import traceback
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).parents[3]


def start(device="h100", zeros=False):
    from kbundle.dryrun import imitation
    from kbundle.model.devices import find_device

    imitation.install(find_device(device), zeros=zeros)


def python(*args):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Group:
    def __init__(self, **options):
        self.options = options
        self.scenarios = []

    def __call__(self, scenario):
        self.scenarios.append(scenario)

        def test():
            failure = self.failures[scenario.__name__]
            assert not failure, failure

        return test

    @cached_property
    def failures(self):
        namespace = self.scenarios[0].__globals__
        name = next(name for name, value in namespace.items() if value is self)
        module = f"{__package__}.{Path(namespace['__file__']).stem}"
        with tempfile.NamedTemporaryFile("r") as report:
            python("-m", __name__, module, name, report.name)
            return json.load(report)

    def run(self):
        start(**self.options)
        failures = {}
        for scenario in self.scenarios:
            faulthandler.dump_traceback_later(40, exit=True)
            try:
                failures[scenario.__name__] = scenario()
            except BaseException:
                failures[scenario.__name__] = traceback.format_exc()
        return failures


if __name__ == "__main__":
    module, name, report = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        failures = getattr(importlib.import_module(module), name).run()
    Path(report).write_text(json.dumps(failures))
