"""The second stage of `make test-gpu`: `python -m tests.gpu.rest FOLDER`, for JUnit reports."""

import subprocess
import sys
from importlib.util import find_spec

# Given both at once, pytest takes `tests` alone, and that leaves out the extras.
SUITES = {"suite": "tests", "extras": "tests/extras"}


def main(folder):
    if not find_spec("pytest"):
        print("SKIPPED every test marked `gpu`: needs what is not installed: pytest")
        return 0
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", "-rfEs"]
    statuses = [
        subprocess.call([*pytest, f"--junitxml={folder}/{name}.xml", path])
        for name, path in SUITES.items()
    ]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
