"""Starts a workload under the best isolation that this machine allows, or refuses to."""

import os
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from kbundle.isolation.landlock import Landlock
from kbundle.isolation.level import Level
from kbundle.isolation.overlay import Overlay
from kbundle.isolation.places import Places
from kbundle.model.errors import Error
from kbundle.system.processes import ProcessGroup


class NoIsolationError(Error):
    """This machine has no way to keep a dry run from changing files."""


def start(
    group: ProcessGroup,
    command: Sequence[str],
    writes: Sequence[Path],
    *,
    cwd: Path,
    env: Mapping[str, str],
    **options: Any,
) -> tuple[subprocess.Popen[bytes], Level]:
    """Start an isolated process as `group.start` would, and return it with its level.

    Every path in `writes` must exist. Close the level once the workload has ended.
    """
    if Path("/") in writes:
        return group.start(command, cwd=cwd, env=env, **options), Level()
    places, reasons = Places.of(command, cwd, env, group.scratch, writes), []
    for kind in (Overlay, Landlock):
        try:
            level: Overlay | Landlock = kind(places)
        except OSError as error:
            reasons.append(error.strerror)
            continue
        variables = {**env, **places.variables(level.lets_write)}
        ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        with ours, theirs:
            ours.setblocking(False)
            enter = partial(_enter, level.enter, theirs)
            try:
                process = group.start(command, cwd=cwd, env=variables, preexec_fn=enter, **options)
            except subprocess.SubprocessError:
                reasons.append(os.fsdecode(ours.recv(4096)))
            else:
                level.follow(*socket.recv_fds(ours, 1, 2)[1])
                return process, level
    raise NoIsolationError(
        "A dry run saves made-up results, and this machine cannot keep those out of your files. "
        "It has no mount namespace with overlays ({}), and no Landlock ({}).\n".format(*reasons),
        "Use Linux 5.13 or later with either of them. Or, where every file can be spared, as in a "
        'throw-away container, give --writes / or set writes = ["/"] on the workload.',
    )


def best_level() -> str | None:
    """Name the isolation that a dry run gets on this machine, by trying it. None if it has none."""
    with ProcessGroup() as group:
        nowhere = {"HOME": str(group.scratch)}
        try:
            process, level = start(group, ["/bin/sh", "-c", ":"], (), cwd=Path("/"), env=nowhere)
        except NoIsolationError:
            return None
        process.wait()
        level.close()
        return level.name


def _enter(enter: Callable[[], list[int]], channel: socket.socket) -> None:
    """Confine the child between fork and exec, and send its descriptors to the parent.

    An error's text is sent too, since no exception's text reaches the parent from here.
    """
    try:
        socket.send_fds(channel, [b"."], enter())
    except Exception as error:
        channel.send(os.fsencode(getattr(error, "strerror", None) or repr(error)))
        raise
