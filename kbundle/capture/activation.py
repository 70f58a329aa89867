"""Decides what capture does in this process: record, check, serve, or nothing."""

import os

from kbundle.capture import launching
from kbundle.capture.launching import Order
from kbundle.capture.provider import Provider
from kbundle.capture.serving import Served, Server
from kbundle.capture.shelf import Shelf
from kbundle.hooks.watching import watch_imports
from kbundle.recording import session
from kbundle.system.locks import once

_seen: set[tuple[str, bool]] = set()


def on_import(module: str, has_run: bool) -> None:
    """`triton` or `torch` is about to be imported, or has just been."""
    if (module, has_run) in _seen or not (_capturing() or launching.orders()):
        return
    _seen.add((module, has_run))
    participant = _capturing()
    if module == "triton" and has_run:
        from kbundle.capture import inductor
        from kbundle.capture.triton import install

        # What turns up in the cache that the command named was compiled out of capture's reach.
        cache = os.path.join(participant.session.folder, "triton") if participant else None
        if install(_provider(), cache):
            inductor.install(_provider())
    elif module == "torch" and participant:
        from kbundle.capture import pytorch

        (pytorch.after_import if has_run else pytorch.before_import)(participant)


def serve(bundle: str | os.PathLike[str], on_miss: str, sha256: str | None) -> Served:
    order = Order.of(bundle, on_miss, sha256)
    provider = _provider()
    if participant := _capturing():
        participant.pinned(sha256)
        return Served(provider.stats)
    assert isinstance(provider, Server)
    shelf = provider.add(Shelf.open(order))
    os.environ.update(launching.environment_with(order))
    watch_imports(on_import)
    return Served(shelf.stats)


def _capturing() -> session.Participant | None:
    participant = session.join()
    return participant if participant and participant.session.capture else None


@once
def _provider() -> Provider:
    if (participant := _capturing()) is None:
        return Server([Shelf.open(order) for order in launching.orders()])
    if participant.session.mode == "check":
        from kbundle.capture.checking import Checker

        for order in launching.orders():
            participant.pinned(order.sha256)
        return Checker(participant)
    if participant.session.mode == "tune":
        from kbundle.capture.tuning import Tuner

        return Tuner(participant)
    from kbundle.capture.recorder import Recorder

    return Recorder(participant)
