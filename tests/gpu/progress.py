"""A pytest plugin that logs each test as it starts and ends, and leaves out those already logged.

`rest` reads the log to see a hang, and to go on after a crash.
"""

import json
import os
from pathlib import Path

import pytest

LOG = "GPU_TESTS_LOG"
"""The variable that names the log."""
_reported = []


def outcomes(log):
    """Return the latest outcome of each test in a log, in the order in which they started."""
    return dict(map(json.loads, log.read_text().splitlines()))


def note(log, test, outcome):
    with log.open("a") as file:
        print(json.dumps([test, outcome]), file=file)


def _log():
    return Path(os.environ[LOG])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    begun = outcomes(_log())
    items[:] = [item for item in items if item.nodeid not in begun]


def pytest_runtest_logstart(nodeid):
    note(_log(), nodeid, "unfinished")


def pytest_runtest_logreport(report):
    _reported.append(report.outcome)


def pytest_runtest_logfinish(nodeid):
    """A test has a report for each of its set-up, call and teardown, and the worst counts."""
    note(_log(), nodeid, min(_reported, key=["failed", "skipped", "passed"].index))
    _reported.clear()
