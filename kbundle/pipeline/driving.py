"""Takes a server through its run: waits until it is ready, drives it, and stops it."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from urllib.parse import urlsplit

from kbundle.pipeline.following import Child, Follower, RunFailedError
from kbundle.pipeline.readiness import Probe

URL_VARIABLE = "KBUNDLE_URL"
GRACE = 10.0
"""Seconds that a server is given to exit, after each signal and after its `drive` has failed."""
WRONG_ADDRESS = 30.0
"""Seconds for which `ready` may answer with a redirect or a 4xx status. Waiting seldom helps."""
NEVER_READY = 1800.0
"""Seconds that a server with no `timeout` may be neither ready nor showing new kernels."""


def environment(ready: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the environment of `drive`, which has the server's address and bypasses proxies."""
    address = urlsplit(ready)
    others = inherited.get("no_proxy") or inherited.get("NO_PROXY")
    direct = others if others == "*" else ",".join(filter(None, [others, address.hostname]))
    own = {URL_VARIABLE: f"http://{address.netloc}", "no_proxy": direct, "NO_PROXY": direct}
    return {**inherited, **own}


def serve(
    follower: Follower, server: Child, start_drive: Callable[[], subprocess.Popen[bytes]]
) -> None:
    """Wait for the server, drive it and stop it.

    If this raises RunFailedError, the caller must kill what is still running.
    """
    _await_ready(follower, server)
    if follower.workload.drive:
        follower.progress.log(f"Workload {follower.workload.name} is ready. Driving it.")
        server.lines.clear()  # What it survived while starting explains no later failure.
        _drive(follower, server, follower.add(start_drive()))
    _stop(follower, server)


def _await_ready(follower: Follower, server: Child) -> None:
    def is_over() -> bool:
        if probe.status == 200 or server.has_exited():
            return True
        now, stalls = time.monotonic(), follower.stalls
        if 200 < probe.status < 500 and now - probe.since > WRONG_ADDRESS:
            fix = "Give `ready` a path that answers 200."
            raise RunFailedError(f"was stopped.{probe.describe()}", fix)
        if not follower.workload.timeout and now - stalls.advanced > NEVER_READY:
            if not stalls.compiling():
                raise RunFailedError(
                    f"was stopped after {NEVER_READY:g} s with no new kernel.{probe.describe()}",
                    "Give `ready` the server's port, or set a `timeout` to wait longer.",
                )
            stalls.advanced = now
        return False

    with closing(Probe(follower.workload.ready)) as probe:
        fix = "Give `ready` the server's port, or raise its `timeout`."
        follower.wait(is_over, probe.describe, fix)
    if server.has_exited():
        follower.linger(server.is_done, GRACE / 10)
        raise RunFailedError(f"ended before {probe.url} was ready. It {server.ending()}")


def _drive(follower: Follower, server: Child, drive: Child) -> None:
    command = f"`{shlex.join(follower.workload.drive)}`"
    follower.wait(
        lambda: server.has_exited() or drive.has_exited(), lambda: f" {command} is driving it."
    )
    if server.process.poll() == 0:  # The last request may have been to shut down.
        follower.linger(drive.has_exited, GRACE)
    if drive.process.poll() == 0 and not server.process.poll():
        follower.linger(drive.is_done, GRACE / 10)
        return
    # A server whose engine has died fails its requests first, and exits a little later.
    follower.linger(server.has_exited, GRACE)
    follower.linger((server if server.has_exited() else drive).is_done, GRACE / 10)
    if server.has_exited():
        raise RunFailedError(f"ended while {command} was driving it. It {server.ending()}")
    raised = f"\nThe server had raised {errors}" if (errors := server.exceptions()) else ""
    raise RunFailedError(f"was driven by {command}, which {drive.ending()}{raised}")


def _stop(follower: Follower, server: Child) -> None:
    """Signal the server's process group, as a terminal would. Its exit status is ignored."""
    # A shell's background job ignores SIGINT, and its children inherit that.
    ignores_sigint = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM)[ignores_sigint:]:
        for pid in follower.group.running():
            with suppress(OSError):
                if os.getpgid(pid) == follower.group.id:
                    os.kill(pid, number)
        if follower.linger(server.has_exited, GRACE):
            follower.linger(server.is_done, GRACE / 5)
            return
    follower.progress.log(f"Workload {follower.workload.name} did not stop when asked. Killing it.")
