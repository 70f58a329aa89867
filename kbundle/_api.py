"""`load` and `jit`: where bundles, the compiler, the tuner and a replay are wired to a library."""

import hashlib
import os
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbundle.bundle.reader import Bundle
from kbundle.model.candidates import Candidate
from kbundle.model.catalog import Catalog
from kbundle.model.errors import BundleDamagedError, BundleError, UsageError
from kbundle.recording import misses, session
from kbundle.recording.collection import Recording, record
from kbundle.runtime.arguments.arrays import Array, empty, meta, to_device
from kbundle.runtime.devices.dry import dry_run, is_dry_run
from kbundle.runtime.launch.graph import Graph, graph
from kbundle.runtime.launch.kernel import Kernel
from kbundle.runtime.launch.library import Library, Stats
from kbundle.runtime.launch.prepared import Launch
from kbundle.runtime.launch.resolver import Observer, Resolver

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

__all__ = [
    "Array",
    "Candidate",
    "Graph",
    "Kernel",
    "Launch",
    "Library",
    "Recording",
    "Stats",
    "dry_run",
    "empty",
    "graph",
    "is_dry_run",
    "jit",
    "load",
    "meta",
    "record",
    "to_device",
]

_DIGEST = re.compile(r"[0-9a-fA-F]{64}")
_participant = session.join()


def load(
    source: "str | os.PathLike[str] | bytes | Traversable",
    *,
    sha256: str | None = None,
    fallback: Library | None = None,
) -> Library:
    """Open a bundle. This needs no compiler, writes nothing and makes no CUDA call.

    `sha256` pins the whole file, as `sha256sum` prints it. `fallback` serves what it lacks.
    """
    if sha256 is not None and not (isinstance(sha256, str) and _DIGEST.fullmatch(sha256)):
        raise UsageError(f"sha256={sha256!r:.80} is not 64 hex digits, as `sha256sum` prints.")
    name = (
        Path(source).name if isinstance(source, str | os.PathLike) else getattr(source, "name", "")
    )
    if _participant and name in _participant.session.file_names:
        return _served(_participant, fallback)
    data = _contents(source, whole=sha256 is not None)
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else name or "the bundle"
    bundle = Bundle(data, label)
    if _participant and bundle.name == _participant.session.name:
        return _served(_participant, fallback)
    if sha256 is not None and (found := hashlib.sha256(data).hexdigest()) != sha256.lower():
        raise BundleDamagedError(
            f"{label} is not the bundle that was pinned: its SHA-256 is {found}, not {sha256}. "
            "Restore the file, or update the pin."
        )
    return _library(bundle, fallback)


def jit(
    recipe: str | os.PathLike[str] = ".", *, tune: bool = False, fallback: Library | None = None
) -> Library:
    """A library that compiles each candidate of a recipe on first use, through the build's cache.

    With `tune`, the first call in each bucket races the candidates and updates `tuning.json`.
    """
    from kbundle.compiler.recipes import read_recipe

    parsed = read_recipe(recipe)
    if _participant and parsed.name == _participant.session.name:
        return _served(_participant, fallback)
    from kbundle.compiler.on_demand import OnDemand
    from kbundle.tuning.records import Tuning, read_results

    catalog = OnDemand(parsed)
    if tune:
        from kbundle.tuning.tuner import Settings, Tuner, report_as_warnings

        settings = Settings.of(catalog.recipe, catalog.toolchain())
        return _library(catalog, fallback, Tuner(settings, report_as_warnings))
    rules = {name: spec.rules for name, spec in catalog.recipe.kernels.items()}
    tuning = Tuning.of(read_results(parsed.tuning_path), rules)
    tuning.require_present(parsed.tuning_path)
    catalog.winners = {name: tuple(winners) for name, winners in tuning.winners.items()}
    return _library(catalog, fallback)


def _library(catalog: Catalog, fallback: Library | None, tuner: Observer | None = None) -> Library:
    path = os.environ.get(misses.VARIABLE)
    observers = [misses.MissLog(path, catalog.name) if path else None, tuner]
    return Library(Resolver(catalog, _resolver_of(fallback), [*filter(None, observers)]))


def _served(participant: session.Participant, fallback: Library | None) -> Library:
    tuners = [_session_tuner(participant)] if participant.session.tuning else []
    return Library(Resolver(participant.bundle, _resolver_of(fallback), [participant, *tuners]))


@cache
def _session_tuner(participant: session.Participant) -> Observer:
    from kbundle.tuning.tuner import Settings, Tuner, report_to_file

    settings = Settings.from_json(participant.session.tuning)
    return Tuner(settings, report_to_file(Path(participant.session.folder)))


def _resolver_of(fallback: Library | None) -> Resolver | None:
    if fallback is not None and not isinstance(fallback, Library):
        raise UsageError("fallback= takes a library, as `kbundle.load` and `kbundle.jit` return.")
    return fallback._resolver if fallback else None


def _contents(source: Any, *, whole: bool) -> Any:
    """Bytes, or a path where the file can be read piece by piece."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        if not whole:
            return source
        source = Path(source)
    if not hasattr(source, "read_bytes"):
        raise UsageError(
            f"load takes a path, bytes or an importlib.resources object, not {source!r:.60}."
        )
    try:
        return source.read_bytes()
    except (OSError, KeyError) as error:
        raise BundleError(f"{source}: cannot open: {error}. Check the path.") from None
    except Exception as error:
        # Each kind of archive has errors of its own for a member that does not unpack.
        raise BundleDamagedError(f"{source} is damaged: {error}. Install it again.") from None
