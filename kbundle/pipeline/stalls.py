"""Notices that a workload shows no new kernel and no output, and says where it is."""

import os
import re
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kbundle.model.errors import listing, shortened
from kbundle.recording import stacks
from kbundle.system.processes import ProcessGroup

QUIET = 180.0
"""Seconds of silence before the first report. Each further one waits twice as long."""
_COMPILERS = frozenset({"nvcc", "cicc", "ptxas", "tileiras", "cc1", "cc1plus", "clang", "clang++"})
_SOURCES = (".cu", ".cpp", ".cc", ".c", ".ptx")
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_MOST_FRAMES, _MOST_THREADS = 12, 6


class Stalls:
    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._size, self._patience = group, 0, QUIET
        self.advanced = self._active = self._looked = time.monotonic()
        """When the workload last showed a new kernel, or was seen to compile."""

    def note_output(self) -> None:
        self._active, self._patience = time.monotonic(), QUIET

    def report(self, subject: str, waiting: str) -> list[str]:
        """Return the lines to show if the silence has lasted long enough. Call this often."""
        if (now := time.monotonic()) - self._looked < QUIET / 100:
            return []
        self._looked = now
        if (size := self._journal_size()) != self._size:
            self._size, self.advanced = size, now
            self.note_output()
        if (quiet := now - self._active) < self._patience:
            return []
        self._patience += quiet
        if sources := self.compiling():
            self.advanced = now
            return [f"{subject} is compiling {sources}."]
        silence = f"{subject} has shown no new kernel and no output for {quiet:.0f} s."
        return [f"{silence}{waiting} It goes on until its `timeout` or Ctrl-C.", *self.places()]

    def compiling(self) -> str:
        """Name the sources that are being compiled, or else the compilers that are running."""
        found = [words for words in self._commands().values() if Path(words[0]).name in _COMPILERS]
        names = {Path(word).name for words in found for word in words if word.endswith(_SOURCES)}
        sources = {name for name in names if not name.startswith(("tmpxft_", "."))}
        return listing(sorted(sources or {f"with {Path(words[0]).name}" for words in found}), 4)

    def places(self) -> Iterator[str]:
        """Yield lines that show each process and its threads' innermost frames, main one first."""
        for pid, words in self._commands().items():
            yield f"  Process {pid}: {shortened(shlex.join(words))}"
            threads = stacks.ask(self._group.scratch, pid).split("\n\n")
            distinct = dict.fromkeys(tuple(_FRAME.findall(text)) for text in reversed(threads))
            for number, frames in enumerate([*filter(None, distinct)][:_MOST_THREADS]):
                shown = frames[: _MOST_FRAMES // 3 if number else _MOST_FRAMES]
                for depth, (file, line, function) in enumerate(shown):
                    yield f"    {'  from' if depth else 'at'} {file}:{line} in {function}"

    def _commands(self) -> dict[int, list[str]]:
        found = {}
        for pid in sorted(self._group.running()):
            with suppress(OSError):
                if text := Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0 "):
                    found[pid] = os.fsdecode(text).split("\0")
        return found

    def _journal_size(self) -> int:
        """Return the journals' total size, which grows only when a process sees something new."""
        return sum(path.stat().st_size for path in self._group.scratch.glob("*.lines"))
