"""`load`, `jit` and `serve`: where bundles, compiler, tuner and replay are wired together."""

# ruff: noqa: F401
# Every public name is taken from here, so that using any joins the session.

import os
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Literal

from kbundle.bundle.opening import check_pin, open_bundle
from kbundle.model.candidates import Candidate
from kbundle.model.catalog import Catalog
from kbundle.model.errors import UsageError
from kbundle.providers.declared import redirecting
from kbundle.recording import misses, session
from kbundle.recording.collection import Recording, record
from kbundle.runtime.arguments.arrays import Array, empty, meta, to_device
from kbundle.runtime.devices.current import is_dry_run
from kbundle.runtime.devices.dry import dry_run
from kbundle.runtime.launch.graph import Graph, graph
from kbundle.runtime.launch.kernel import Kernel
from kbundle.runtime.launch.library import Library, Stats
from kbundle.runtime.launch.prepared import Launch
from kbundle.runtime.launch.resolver import Observer, Resolver
from kbundle.system.locks import once

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

    from kbundle.providers.captured.serving import Served

_participant = session.join()
if _participant and _participant.session.device:
    from kbundle.hooks.watching import after_import

    after_import("torch", lambda: import_module("kbundle.dryrun.custom_ops").install())


def load(
    source: "str | os.PathLike[str] | bytes | Traversable",
    *,
    sha256: str | None = None,
    fallback: Library | None = None,
) -> Library:
    """Open a bundle. This needs no compiler, writes nothing and makes no CUDA call.

    `sha256` pins the whole file, as `sha256sum` prints it. `fallback` serves what it lacks.
    """
    check_pin(sha256)
    if _participant and redirecting.is_own_bundle(_participant.session, source):
        _participant.pinned(sha256)
        return _served(_participant, fallback)
    return _library(open_bundle(source, sha256), fallback)


def jit(
    recipe: str | os.PathLike[str] = ".", *, tune: bool = False, fallback: Library | None = None
) -> Library:
    """A library that compiles each candidate of a recipe on first use, through the build's cache.

    With `tune`, the first call in each bucket races the candidates and updates `tuning.json`.
    """
    from kbundle.compiler.recipes import read_recipe

    parsed = read_recipe(recipe)
    if _participant and redirecting.is_own_recipe(_participant.session, parsed.path, parsed.name):
        return _served(_participant, fallback)
    from kbundle.compiler.on_demand import OnDemand
    from kbundle.providers.declared.results import race_terms, tuning_of
    from kbundle.tuning.records import read_results

    catalog = OnDemand(parsed)
    if tune:
        from kbundle.providers.declared.tuning import Racing
        from kbundle.tuning.tuner import Settings, Tuner, report_as_warnings

        tuner = Tuner(Settings.of(parsed), report_as_warnings)
        terms = race_terms(catalog.recipe, catalog.toolchain())
        return _library(catalog, fallback, Racing(tuner, terms))
    rules = {name: spec.rules for name, spec in catalog.recipe.kernels.items()}
    tuning = tuning_of(read_results(parsed.tuning_path), rules)
    tuning.require_present(parsed.tuning_path)
    catalog.winners = {name: tuple(winners) for name, winners in tuning.winners.items()}
    return _library(catalog, fallback)


def serve(
    bundle: str | os.PathLike[str],
    *,
    on_miss: Literal["compile", "error"] = "compile",
    sha256: str | None = None,
    only: Sequence[str] | None = None,
    host_code: bool = False,
) -> "Served":
    """Have the JITs take their kernels from a bundle, in this process and its children from now on.

    With `on_miss="compile"`, they compile what the bundle lacks, as they always did.
    `only` has patterns for the names of the kernels to serve. All others are left untouched.
    `host_code` lets the bundle run code in this process, so trust it as you would a package.
    """
    from kbundle.providers.captured import activation
    from kbundle.providers.captured.options import ServeOptions

    return activation.serve(ServeOptions.of(bundle, on_miss, sha256, only, host_code))


def _library(catalog: Catalog, fallback: Library | None, tuner: Observer | None = None) -> Library:
    observers = [misses.MissLog.if_wanted(catalog.name), tuner]
    return Library(Resolver(catalog, _resolver_of(fallback), [*filter(None, observers)]))


def _served(participant: session.Participant, fallback: Library | None) -> Library:
    return Library(Resolver(participant.bundle, _resolver_of(fallback), _observers(participant)))


@once
def _observers(participant: session.Participant) -> list[Observer]:
    from kbundle.providers.declared.replaying import observer_for

    if not participant.session.tuning:
        return [observer_for(participant)]
    from kbundle.providers.declared.tuning import Racing
    from kbundle.tuning.tuner import session_tuner

    terms = participant.session.providers["declared"]["races"]
    return [observer_for(participant), Racing(session_tuner(participant.session), terms)]


def _resolver_of(fallback: Library | None) -> Resolver | None:
    if fallback is not None and not isinstance(fallback, Library):
        raise UsageError("fallback= takes a library, as `kbundle.load` and `kbundle.jit` return.")
    return fallback._resolver if fallback else None
