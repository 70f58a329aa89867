"""Lets the command ask a workload's processes for their Python stacks, even if they are stuck."""

import faulthandler
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

_FILE = "stacks"
_SIGNAL = signal.SIGURG
"""A process with no handler for this signal ignores it."""
_PATIENCE = 2


def offer(folder: Path) -> None:
    """From now on, this process and its forks append their stacks to a file when signalled."""
    if signal.getsignal(_SIGNAL) == signal.SIG_DFL:
        descriptor = os.open(folder / _FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(_SIGNAL, descriptor)


def ask(folder: Path, pid: int) -> str:
    """Return a process's stacks as faulthandler prints them, or "" if it offers none."""
    with suppress(OSError), (folder / _FILE).open(errors="replace") as file:
        if not _has_open(pid, f"{folder.name}/{_FILE}"):
            return ""
        file.seek(0, os.SEEK_END)
        os.kill(pid, _SIGNAL)
        text, deadline = "", time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            time.sleep(0.1)
            if not (more := file.read()) and text:
                break
            text += more
        return text
    return ""


def _has_open(pid: int, name: str) -> bool:
    """Whether a process still has the file open. If not, its stacks would go to another file."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if os.readlink(link).endswith(name):
                return True
    return False
