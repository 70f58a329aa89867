"""Follows a running workload: relays its output, holds it to its timeout, and reports stalls."""

import os
import re
import selectors
import subprocess
import time
from collections import defaultdict, deque
from collections.abc import Callable
from math import inf
from urllib.parse import urlsplit

from kbundle.model.recipe import Workload
from kbundle.pipeline.command_flags import advising_readback_flag
from kbundle.pipeline.stalls import Stalls
from kbundle.system.processes import ProcessGroup, describe_exit, final_error
from kbundle.system.progress import Progress

_TAIL = 2000
"""Lines of output that are kept, to say why a workload failed."""
_CHILDREN_GRACE = 10
"""Seconds that a workload's children may go on for after it has exited."""
_LOGGED = re.compile(r"(\(\w+ pid=\d+\) )?(?:[A-Z]+ [\d-]+ [\d:]+ \[\S+\] )?(.*)", re.DOTALL)
"""A line may start with its process and with a logger's stamp, as vLLM's tracebacks do."""
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class RunFailedError(Exception):
    """A run went wrong. The `cause` continues a sentence that starts with the workload's name."""

    def __init__(self, cause: str, fix: str = "") -> None:
        """Without a `fix`, the program failed by itself, and the caller gives the advice."""
        self.cause, self.fix = cause, fix


class Child:
    """A process, with the last lines that it and its own children printed."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process, self.output_has_ended = process, False
        self.lines, self._pending = deque[str](maxlen=_TAIL), b""

    def has_exited(self) -> bool:
        return self.process.poll() is not None

    def is_done(self) -> bool:
        return self.output_has_ended and self.has_exited()

    def take(self, chunk: bytes) -> list[str]:
        """Add output, and return the lines that it completes. An empty chunk ends the output."""
        *lines, self._pending = (self._pending + chunk).split(b"\n")
        if self._pending and (not chunk or len(self._pending) > 65536):
            lines, self._pending = [*lines, self._pending], b""
        self.output_has_ended = not chunk
        self.lines += (texts := [line.decode(errors="replace").rstrip() for line in lines])
        return texts

    def exceptions(self) -> str:
        """Return each process's last exception, in the order in which they first failed."""
        output, failed = defaultdict(list), []
        for line in self.lines:
            process, text = _LOGGED.findall(_COLOUR.sub("", line))[0]
            output[process].append(text)
            if text.endswith("Traceback (most recent call last):"):
                failed.append(process)
        found = dict.fromkeys(final_error(output[process]) for process in dict.fromkeys(failed))
        return "\nThen: ".join(f"{text:.500}" for text in [*found][:3])

    def ending(self) -> str:
        """Say how the process ended, as in "exited with status 1: KeyError: 'x'"."""
        words = self.exceptions() or f"{final_error(self.lines):.500}"
        return f"{describe_exit(self.process.wait())}{f': {words}' if words else '.'}"


class Follower:
    """Relays the output of a workload's processes while it waits for them.

    `supervise` returns the seconds to add to the timeout, or None to stop the workload.
    """

    def __init__(
        self,
        group: ProcessGroup,
        workload: Workload,
        progress: Progress,
        supervise: Callable[[], float | None],
        *,
        advises_flags: bool,
    ) -> None:
        self._reworded = advising_readback_flag if advises_flags else str
        self.group, self.workload, self.progress = group, workload, progress
        self._supervise, self._began = supervise, time.monotonic()
        self._selector = selectors.PollSelector()
        self._children: list[Child] = []
        self.stalls = Stalls(group)

    def add(self, process: subprocess.Popen[bytes]) -> Child:
        assert process.stdout is not None
        self._children.append(child := Child(process))
        self._selector.register(process.stdout, selectors.EVENT_READ, child)
        return child

    def close(self) -> None:
        for child in self._children:
            assert child.process.stdout is not None
            child.process.stdout.close()

    def wait(
        self,
        is_over: Callable[[], bool],
        waiting: Callable[[], str] = str,
        fix: str = "Raise its `timeout`, or have it do less work.",
    ) -> None:
        """Relay output until `is_over`. `waiting` gives a sentence on what is being waited for."""
        name, timeout = self.workload.name, self.workload.timeout or inf
        while not is_over():
            allowance = self._step()
            if time.monotonic() - self._began > timeout + allowance and not is_over():
                for line in (f"Workload {name} is out of time.", *self.stalls.places()):
                    self.progress.log(line)
                raise RunFailedError(f"passed its timeout of {timeout:g} s.{waiting()}", fix)
            for line in self.stalls.report(f"Workload {name}", waiting()):
                self.progress.log(line)

    def linger(self, is_over: Callable[[], bool], seconds: float) -> bool:
        """Relay output until `is_over`, for at most this long. The timeout does not apply."""
        deadline = time.monotonic() + seconds
        while not is_over() and time.monotonic() < deadline:
            self._step()
        return is_over()

    def finish(self, child: Child) -> None:
        """Wait for a workload that ends by itself. Raises RunFailedError if it fails."""
        self.wait(child.has_exited)
        if not self.linger(child.is_done, _CHILDREN_GRACE):
            name = self.workload.name
            self.progress.log(f"Workload {name} left processes running. Stopping them.")
        if child.process.returncode:
            raise RunFailedError(child.ending())

    def _step(self) -> float:
        for key, _ in self._selector.select(0.05 if self._selector.get_map() else 0.002):
            if not (chunk := os.read(key.fd, 65536)):
                self._selector.unregister(key.fileobj)
            for line in (lines := key.data.take(chunk)):
                self.progress.log(self._reworded(line))
            if not (lines and all(map(self._is_poll, lines))):
                self.stalls.note_output()
        if (allowance := self._supervise()) is None:
            raise RunFailedError("was stopped.")
        return allowance

    def _is_poll(self, line: str) -> bool:
        """Whether a line only logs a request for `ready`, which is no sign of progress."""
        ready = self.workload.ready
        return bool(ready) and f"GET {urlsplit(ready).path or '/'}" in line
