"""Starts child processes that cannot outlive this process, even if it is killed."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

MARK = "KBUNDLE_GROUP_"
"""The prefix of an environment variable that each member of a group inherits."""
_REMOVE = 'chmod -R u+rwX "$1"; rm -rf "$1"'
# The guard leads the group and waits on a pipe, which closes however this process ends.
_GUARD = f"""
trap "" TERM HUP; read _; kill -TERM 0; sleep 0.2
for file in $(grep -lsFz "$2=" /proc/[0-9]*/environ); do
    file=${{file%/*}}; kill -KILL "${{file##*/}}"
done
{_REMOVE}; kill -KILL 0
"""
_KILL_TIMEOUT = 30
"""Seconds to wait for killed processes. A process that is stuck in a driver may never end."""
_RANK = re.compile(r"^\[rank\d+\]: ?")
_LAUNCHER = re.compile(r"^[\w.]*(ChildFailedError|ProcessRaisedException|CalledProcessError)\b")


class ProcessGroup:
    """A set of processes and their descendants, with a scratch folder that is removed with them.

    A process that starts its own session is still found, through its ancestors or through the
    variable that it inherits.
    """

    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="kbundle-"))
        self._owner, self._mark = os.getpid(), MARK + os.urandom(6).hex()
        self._members: list[subprocess.Popen[bytes]] = []
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "kbundle-guard", self.scratch, self._mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        options["env"] = {**options.get("env", os.environ), self._mark: "1"}
        process = subprocess.Popen(command, process_group=self._guard.pid, **options)
        self._members.append(process)
        return process

    @property
    def id(self) -> int:
        return self._guard.pid

    def running(self) -> set[int]:
        """Return the ids of the processes started in the group, and of their descendants."""
        return self._descendants() - {self.id}

    def kill(self) -> None:
        if self._guard.returncode is None and os.getpid() == self._owner:
            # Stop the processes first, so that none can fork between the search and the kill.
            stopped: set[int] = set()
            while found := self._descendants() - stopped:
                _signal(found, signal.SIGSTOP)
                stopped |= found
            _kill(stopped)
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
            for member in self._members:
                member.kill()
                member.wait()

    def close(self) -> None:
        if os.getpid() == self._owner:
            self.kill()
            shutil.rmtree(self.scratch, ignore_errors=True)
            if self.scratch.exists():  # It has folders that their owner may not list or change.
                subprocess.run(["/bin/sh", "-c", _REMOVE, "-", self.scratch], capture_output=True)

    def _descendants(self) -> set[int]:
        found, children = [], defaultdict(list)
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError, ValueError):
                parent, group = map(int, _status(pid)[1:3])
                children[parent].append(pid)
                mark = f"{self._mark}=".encode()
                if group == self._guard.pid or mark in Path(f"/proc/{pid}/environ").read_bytes():
                    found.append(pid)
        for pid in found:
            found += children.pop(pid, ())
        return set(found)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _kill(pids: set[int]) -> None:
    """Kill the processes and wait for them, since a namespace's last process must unmount it."""
    _signal(pids, signal.SIGKILL)
    deadline = time.monotonic() + _KILL_TIMEOUT
    while (pids := set(filter(_is_alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_alive(pid: int) -> bool:
    with suppress(OSError, IndexError):
        return _status(pid)[0] not in (b"Z", b"X")
    return False


def _status(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat after the name: state, parent, group and so on."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def final_error(output: Iterable[str]) -> str:
    """Return the exception of the last traceback that is not a launcher's, or else the last line.

    Advice may follow an exception, and so may a launcher's own traceback and summary.
    """
    exception, last, indent = "", "", None
    for line in (_RANK.sub("", line) for line in output):
        text, depth = line.strip(), len(line) - len(line.lstrip())
        if text.endswith("Traceback (most recent call last):"):
            indent = depth
        elif text and indent is not None and depth <= indent:
            exception, indent = exception if _LAUNCHER.search(text) else text, None
        elif text and exception.endswith(":"):
            exception += f" {text}"
        last = text or last
    return exception or last
