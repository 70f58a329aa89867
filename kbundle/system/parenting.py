"""Runs a program as a child, while its signals and exit status stay as they would be after exec."""

import os
import resource
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
"""A program would inherit that these are ignored."""
_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}


def run_to_end(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Pass on every signal until the program ends, and return its status as `subprocess` would."""
    awaited = signal.valid_signals() - _JOB_CONTROL - {signal.SIGKILL, signal.SIGSTOP}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = os.posix_spawnp(
        command[0], [*command], environment, setsigmask=mask, setsigdef=IGNORED_BY_PYTHON
    )
    while True:
        sent = signal.sigwaitinfo(awaited)
        if sent.si_signo == signal.SIGCHLD:
            # The first process of a container also inherits its orphans.
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    return os.waitstatus_to_exitcode(ended[1])
        # A terminal sends Ctrl-C to the child too, but a hang-up only to its session's leader.
        elif sent.si_code <= 0 or sent.si_signo == signal.SIGHUP:
            os.kill(child, sent.si_signo)


def exit_with(status: int) -> NoReturn:
    """End as the child did: with its exit status, or by its signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    # The first process of a container survives its own signals.
    sys.exit(128 - status if status < 0 else status)
