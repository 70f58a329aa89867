"""The first stage of `make test-gpu`: `python -m tests.gpu.quick RESULTS.json`.

It needs torch, Triton and kbundle's dependencies, and not pytest. Nothing is skipped. The results
are replaced whole after each check, so a run that is killed leaves all that it had learnt.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import kbundle
from kbundle.model.errors import Error
from kbundle.system.files import write_file

ROOT = Path(__file__).resolve().parents[2]
LIMIT = 280
"""Seconds for all the checks. What has not ended by then fails."""


class Results:
    def __init__(self, path):
        self._path, self._began, self._lock = path, time.monotonic(), threading.RLock()
        self._fields, self._tests = {}, {}
        started = datetime.now(UTC).isoformat(timespec="seconds")
        self.update(outcome="unfinished", started=started, card=None, driver=None)

    def update(self, **fields):
        with self._lock:
            self._fields.update(fields, seconds=round(time.monotonic() - self._began, 1))
            text = json.dumps(self._fields | {"tests": self._tests}, indent=1)
            write_file(self._path, text.encode() + b"\n")

    def run(self, check, program):
        """Returns whether it passed."""
        name, began, details = f"{check.__name__}[{program.name}]", time.monotonic(), {}
        self._note(name, outcome="unfinished")
        try:
            check(program, details)
            error = None
        except AssertionError as failure:
            error = str(failure)
        except Exception:
            error = traceback.format_exc()
        outcome = "passed" if error is None else "failed"
        seconds = round(time.monotonic() - began, 1)
        self._note(name, outcome=outcome, seconds=seconds, error=error, details=details)
        print(f"{outcome} in {seconds} s: {name}\n{error or ''}".rstrip(), flush=True)
        return error is None

    def _note(self, name, **test):
        with self._lock:
            self._tests[name] = test
            self.update()


def needed_versions():
    """None for what is not installed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = ["torch", "triton", *(re.match(r"[\w-]+", line)[0] for line in project["dependencies"])]
    versions = dict.fromkeys(names)
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def answer_of(*command):
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=10)
        return None if done.returncode else done.stdout.partition("\n")[0]
    return None


def find_card(results):
    from kbundle.runtime.devices import driver

    card = driver.gpus()[0].profile
    release = answer_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    cuda = "{}.{}".format(*driver.version())
    results.update(card=card.to_json(), driver={"release": release, "cuda": cuda})
    print(f"{card.name}, driver {release} for CUDA {cuda}", flush=True)
    return card


def run_checks(results, card, folder):
    from tests.gpu import checks

    deadline = time.monotonic() + LIMIT

    def run(name, *chosen):
        program = checks.Program(name, folder / name, card, deadline)
        return [results.run(check, program) for check in chosen]

    # The race goes alone, since other work on the GPU would disturb its times.
    passes = run("race", checks.fastest_config_wins)
    both = (
        checks.dry_trace_has_the_candidates_of_the_real_one,
        checks.served_outputs_are_the_stock_ones,
    )
    with ThreadPoolExecutor() as pool:
        for future in [pool.submit(run, name, *both) for name in ("eager", "compiled")]:
            passes += future.result()
    return all(passes)


def stage(results):
    """Returns what went wrong."""
    versions = needed_versions()
    own = {"python": platform.python_version(), "kbundle": kbundle.__version__}
    results.update(versions=own | versions, commit=answer_of("git", "rev-parse", "HEAD"))
    if missing := [name for name, version in versions.items() if version is None]:
        return f"{sys.executable} lacks {', '.join(missing)}. Install what it lacks, or set PYTHON."
    try:
        card = find_card(results)
    except Error as error:
        return f"This needs an NVIDIA GPU. {error}"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        os.environ.update(PYTHONPATH=path, KBUNDLE_CACHE=os.path.join(folder, "cache"))
        os.environ.pop("KBUNDLE_MISS_LOG", None)
        return None if run_checks(results, card, Path(folder)) else "A check failed."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    path = parser.parse_args().results
    if not __debug__:
        parser.error("the checks are assertions, so run without -O and PYTHONOPTIMIZE")
    results = Results(path)
    try:
        error = stage(results)
    except Exception:
        error = traceback.format_exc()
    results.update(outcome="failed" if error else "passed", error=error)
    print(f"{error or 'All passed.'}\nThe results are in {path}.")
    return 1 if error else 0


if __name__ == "__main__":
    sys.exit(main())
