"""Decides what capture does in this process, and installs each JIT's adapter as it is imported."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

from kbundle.hooks.patching import all_or_none, patch
from kbundle.hooks.table import JITS
from kbundle.hooks.versions import UnsupportedError, require_supported
from kbundle.hooks.watching import BINDINGS, watch_imports
from kbundle.model.warning import warning
from kbundle.providers.captured.answers import Answers, CaptureProblem
from kbundle.providers.captured.counting import CountingServer
from kbundle.providers.captured.environment import environment_with
from kbundle.providers.captured.options import ServeOptions, inherited
from kbundle.providers.captured.served_bundle import ServedBundle
from kbundle.providers.captured.serving import Served, Server
from kbundle.recording import session
from kbundle.recording.journal import entry
from kbundle.system import frames, tally
from kbundle.system.locks import once
from kbundle.system.versions import ABSENT, installed_version

if TYPE_CHECKING:
    from kbundle.providers.captured.recorder import Recorder

_seen: set[tuple[str, bool]] = set()
_tried: set[str] = set()
_installed: set[str | None] = {None}


def on_import(module: str, has_run: bool) -> None:
    """torch or a JIT's module is about to be imported, or has just been."""
    participant = _capturing()
    if not (participant or inherited()):
        return
    if module == "torch" and participant and (module, has_run) not in _seen:
        from kbundle.dryrun import workload

        _seen.add((module, has_run))
        (workload.after_torch if has_run else workload.before_torch)(participant)
    if module == BINDINGS and participant and not has_run:
        from kbundle.dryrun import workload

        workload.before_bindings(participant)
    for name, jit in JITS.items():
        if module in jit.packs and (participant or _server().may_serve(jit.prefix)):
            packs = import_module(f"kbundle.jits.{name}.packs")
            packs.seek(module, _answers(), is_workload=participant is not None)
        # A JIT whose kernels nobody serves is left alone, until a later `serve` wants it.
        is_due = has_run and jit.module == module and name not in _tried
        if is_due and (participant or _server().may_serve(jit.prefix)):
            _tried.add(name)
            # What turns up in the cache that the command named was compiled out of capture's reach.
            cache = os.path.join(participant.session.folder, name) if participant else None
            try:
                note = install(name, _answers(), cache)
                if participant and note:
                    participant.journal.add(entry("note", text=note))
                if participant:
                    release = installed_version(*jit.distributions)
                    participant.journal.add(entry("release", jit=name, release=release))
            except UnsupportedError as error:
                _unsupported(name, str(error))


def install(name: str, answers: Answers, cache: str | None = None) -> str | None:
    """One JIT's adapter, whole or not at all. Raises UnsupportedError.

    It gives a note if the release is later than the tested ones.
    """
    if (jit := JITS[name]).compiles_with not in _installed:
        return None
    frames.library_packages.add(jit.package)
    with all_or_none():
        # A JIT that another's module wakes may never be used, so it checks when it first is.
        note = None if jit.compiles_with else require_supported(jit)
        import_module(f"kbundle.jits.{name}").install(answers, cache)
    _installed.add(name)
    return note


def _unsupported(name: str, cause: str) -> None:
    """Report a JIT that cannot be captured: when it compiles if that can be seen, or else now."""
    jit, participant = JITS[name], _capturing()

    def tell(kernel: str, remark: str = "") -> None:
        """A `remark` says that some of the kernel ships all the same, and what does not."""
        if remark and participant and not isinstance(participant, session.Checker):
            participant.journal.add(
                entry("note", text=warning("release-unsupported", f"{remark}: {cause}"))
            )
        elif not _answers().skips(kernel):
            problem = CaptureProblem(kernel, *frames.calling_line(), cause, tolerated=True)
            _answers().cannot_capture(name, problem)

    if jit.steps_aside:
        with suppress(UnsupportedError), all_or_none():
            import_module(f"kbundle.jits.{name}").step_aside(tell)
            return
        # Another package may have a module of that name, as CUTLASS's own interface does.
        if installed_version(*jit.distributions) == ABSENT:
            return
    place = sys.modules[jit.module].__file__ or jit.module, 1
    problem = CaptureProblem(f"{jit.title}'s kernels", *place, cause, tolerated=jit.is_optional)
    _answers().cannot_capture(name, problem)


def serve(options: ServeOptions) -> Served:
    if participant := _capturing():
        participant.pinned(options.sha256)
        if isinstance(participant, session.Checker):
            options.warn_of_unmatched_patterns(participant.bundle)
        return Served(_answers().stats)
    options.warn_of_unmatched_patterns(opened := options.open())
    served = _server().add(ServedBundle(options, opened))
    toolkit = os.environ.get("CUDA_HOME")
    os.environ.update(environment_with(options, opened))
    # torch looks for the toolkit once, as this module is imported.
    extensions = sys.modules.get("torch.utils.cpp_extension")
    if extensions and toolkit != os.environ.get("CUDA_HOME"):
        patch(extensions, CUDA_HOME=os.environ["CUDA_HOME"])
    watch_imports(JITS, on_import)
    return Served(served.stats)


def _capturing() -> session.Participant | None:
    participant = session.join()
    return participant if participant and "captured" in participant.session.providers else None


@once
def _server() -> Server:
    kind = CountingServer if tally.is_on() else Server
    return kind([ServedBundle(options, options.open()) for options in inherited()])


@once
def _answers() -> "Server | Recorder":
    if (participant := _capturing()) is None:
        return _server()
    if isinstance(participant, session.Checker):
        from kbundle.providers.captured.checking import CheckedServer

        for options in inherited():
            participant.pinned(options.sha256)
        return CheckedServer(participant)
    if participant.session.tuning:
        from kbundle.providers.captured.race import RacingRecorder

        return RacingRecorder(participant)
    from kbundle.providers.captured.recorder import Recorder

    return Recorder(participant)
