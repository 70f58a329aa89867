"""The first stage of `make test-gpu`: `python -m tests.gpu.quick RESULTS.json [PROGRAM]...`.

It needs torch, Triton and kbundle's dependencies, and not pytest. Whatever uses the GPU runs in a
process of its own under a time limit, so a crash or a hang fails one check and the rest go on. The
results are replaced whole after each check, so a run that is killed leaves all that it had learnt.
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
from kbundle.model.devices import Profile
from kbundle.system.files import write_file

ROOT = Path(__file__).resolve().parents[2]
LIMIT = 150
"""The seconds after which a command counts as hung, unless `--limit` says otherwise."""
_CORES_PER_PROGRAM = 2
_CARD = """
import json
from kbundle.runtime.devices import driver
print(json.dumps([driver.gpus()[0].profile.to_json(), "{}.{}".format(*driver.version())]))
"""


class NoCard(Exception):
    """kbundle cannot use a GPU here. The message says why."""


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

    def expect(self, check, program):
        self._note(_name(check, program), outcome="not started")

    def run(self, check, program):
        """Run a check, and record how it ended."""
        from tests.gpu.checks import Skipped

        name, began, details = _name(check, program), time.monotonic(), {}
        self._note(name, outcome="unfinished")
        try:
            check(program, details)
            outcome, error = "passed", None
        except Skipped as reason:
            outcome, error = "skipped", str(reason)
        except AssertionError as failure:
            outcome, error = "failed", str(failure)
        except Exception:
            outcome, error = "failed", traceback.format_exc()
        seconds = round(time.monotonic() - began, 1)
        self._note(name, outcome=outcome, seconds=seconds, error=error, details=details)
        print(f"{outcome} in {seconds} s: {name}\n{error or ''}".rstrip(), flush=True)

    def outcomes(self):
        return {name: test["outcome"] for name, test in self._tests.items()}

    def _note(self, name, **test):
        with self._lock:
            self._tests[name] = test
            self.update()


def _name(check, program):
    return f"{check.__name__}[{program.name}]"


def needed_versions():
    """Return the version of each package that the stage needs, or None if it is not installed."""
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


def find_card(results, limit):
    """Ask another process, since the first call of a real driver may itself crash or hang."""
    command = [sys.executable, "-c", _CARD]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=limit)
    if done.returncode:
        raise NoCard(done.stderr.strip() or f"The driver ended with status {done.returncode}.")
    fields, cuda = json.loads(done.stdout)
    release = answer_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    results.update(card=fields, driver={"release": release, "cuda": cuda})
    print(f"{fields['name']}, driver {release} for CUDA {cuda}", flush=True)
    return Profile.from_json(fields)


def run_checks(results, plans, card, folder, limit):
    """Start the plans in their order, as many at a time as the cores allow."""
    from tests.gpu.program import Program

    programs = {
        plan.program: Program(plan.program, folder / plan.program, card, limit, plan.capture)
        for plan in plans
    }
    for plan in plans:
        for check in plan.checks:
            results.expect(check, programs[plan.program])

    def run(plan):
        for check in plan.checks:
            results.run(check, programs[plan.program])

    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // _CORES_PER_PROGRAM)) as pool:
        list(pool.map(run, [plan for plan in plans if not plan.is_timed]))
    for plan in plans:
        if plan.is_timed:
            run(plan)


def verdict(results):
    """Return what is wrong with the outcomes of the checks, if anything is."""
    outcomes = [*results.outcomes().values()]
    if failed := sum(outcome not in ("passed", "skipped") for outcome in outcomes):
        return f"{failed} of {len(outcomes)} checks failed."
    return None if "passed" in outcomes else "No check ran."


def stage(results, options):
    """Run the stage, and return what went wrong, if anything did."""
    versions = needed_versions()
    own = {"python": platform.python_version(), "kbundle": kbundle.__version__}
    results.update(versions=own | versions, commit=answer_of("git", "rev-parse", "HEAD"))
    if missing := [name for name, version in versions.items() if version is None]:
        return f"{sys.executable} lacks {', '.join(missing)}. Install what it lacks, or set PYTHON."

    # These need the packages that were just looked for.
    from kbundle.isolation.starting import best_level
    from tests.gpu.checks import PLANS

    names = [plan.program for plan in PLANS]
    if unknown := [name for name in options.programs if name not in names]:
        return f"There is no program {unknown[0]!r}. Choose among {', '.join(names)}."
    try:
        card = find_card(results, options.limit)
    except NoCard as error:
        return f"This needs an NVIDIA GPU. {error}"
    # Where a dry run cannot be isolated, it is refused until it may write anywhere.
    results.update(isolated=(is_isolated := bool(best_level())))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folder = Path(tempfile.mkdtemp(dir=options.keep) if options.keep else temporary).resolve()
        os.environ.update(
            PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            KBUNDLE_CACHE=str(folder / "cache"),
            KBUNDLE_WRITES="" if is_isolated else "/",
        )
        os.environ.pop("KBUNDLE_MISS_LOG", None)
        plans = [plan for plan in PLANS if plan.program in (options.programs or names)]
        run_checks(results, plans, card, folder, options.limit)
    return verdict(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("programs", nargs="*", help="check only these programs")
    parser.add_argument("--limit", type=float, default=LIMIT, help="seconds for each command")
    parser.add_argument("--keep", metavar="FOLDER", help="keep the projects and logs in there")
    options = parser.parse_intermixed_args()
    if not __debug__:
        parser.error("the checks are assertions, so run without -O and PYTHONOPTIMIZE")
    results = Results(options.results)
    try:
        error = stage(results, options)
    except Exception:
        error = traceback.format_exc()
    results.update(outcome="failed" if error else "passed", error=error)
    print()
    for name, outcome in results.outcomes().items():
        print(f"{outcome:8} {name}")
    print(f"{error or 'No check failed.'}\nThe results are in {options.results}.")
    return 1 if error else 0


if __name__ == "__main__":
    sys.exit(main())
