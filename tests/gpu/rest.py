"""The second stage of `make test-gpu`: `python -m tests.gpu.rest FOLDER`, for its reports.

It runs the tests marked `gpu`. If one crashes pytest or hangs, that test fails, and a new pytest
runs those that had not started. FOLDER gets a log of each suite's outcomes, and JUnit reports.
"""

import itertools
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from tests.gpu.processes import stop

# Given both at once, pytest takes `tests` alone, and that leaves out the extras.
SUITES = {"suite": "tests", "extras": "tests/extras"}
LIMIT = 300
"""The seconds after which a test counts as hung."""
_COLLECTING = 300
"""The seconds that pytest may take to reach its first test."""


def run_suite(path, log, limit=LIMIT):
    """Run the tests marked `gpu` under `path`, and return whether none failed."""
    from tests.gpu import progress

    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    for old in log.parent.glob(f"{log.stem}*.xml"):
        old.unlink()
    flags = "-m", "gpu", "-rfEs", "--continue-on-collection-errors", "-p", progress.__name__
    for attempt in itertools.count(1):
        report = log.with_name(f"{log.stem}.xml" if attempt == 1 else f"{log.stem}-{attempt}.xml")
        command = [sys.executable, "-m", "pytest", *flags, f"--junitxml={report}", path]
        process = subprocess.Popen(command, env=os.environ | {progress.LOG: str(log)})
        status = _wait(process, log, limit)
        found = progress.outcomes(log)
        if not (unfinished := [test for test in found if found[test] == "unfinished"]):
            break
        progress.note(log, unfinished[0], "hung" if status is None else "crashed")
    failures = [test for test in found if found[test] not in ("passed", "skipped")]
    for test in failures:
        print(f"{found[test]:8} {test}", flush=True)
    return status == 0 and not failures


def _wait(process, log, limit):
    """Return pytest's exit status, or None if it was stopped because its log had stood still."""
    size, deadline = log.stat().st_size, time.monotonic() + _COLLECTING
    while process.poll() is None:
        if size != (size := log.stat().st_size):
            deadline = time.monotonic() + limit
        elif time.monotonic() > deadline:
            stop(process)
            return None
        time.sleep(0.05)
    return process.returncode


def main(folder):
    if not find_spec("pytest"):
        print("SKIPPED every test marked `gpu`: needs what is not installed: pytest")
        return 0
    folder = Path(folder).resolve()
    passes = [run_suite(path, folder / f"{name}.jsonl") for name, path in SUITES.items()]
    return int(not all(passes))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
