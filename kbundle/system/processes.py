"""Child processes that cannot outlive this one, even if it is killed."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

# The guard leads the group and waits on a pipe, which closes however this process ends.
_GUARD = 'trap "" TERM HUP; read _; kill -TERM 0; sleep 0.2; rm -rf "$1"; kill -KILL 0'


class ProcessGroup:
    """Processes and all their descendants, with a scratch folder that goes when they do."""

    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="kbundle-"))
        self._owner = os.getpid()
        self._members: list[subprocess.Popen[bytes]] = []
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "kbundle-guard", self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(command, process_group=self._guard.pid, **options)
        self._members.append(process)
        return process

    def kill(self) -> None:
        if self._guard.returncode is None and os.getpid() == self._owner:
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
