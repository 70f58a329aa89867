"""Defines `load`, `jit` and `serve`, which wire together bundles, compiler, tuner and replay."""

# ruff: noqa: F401
# `kbundle` takes every public name but the errors from this module, so a workload joins the running
# command's session whichever name it uses first.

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
    """Open a bundle, and return its kernels as a `Library`.

    `source` is a path, the bundle's bytes or an `importlib.resources` object. Opening needs no
    compiler, writes nothing and makes no CUDA call. Each module is read and checked when it is
    first needed.

    `sha256` is the digest that the whole file must have, as `sha256sum` prints it. `fallback` is a
    library that takes the calls for which this bundle has no candidate.

    In a workload of `kbundle replay`, `check` or `tune`, loading the recipe's own bundle gives what
    that command is testing, even if the file does not exist yet.

    Raises `BundleError` if the file is unreadable, damaged, too new or not the pinned one.
    """
    check_pin(sha256)
    if _participant and redirecting.is_own_bundle(_participant.session, source):
        _participant.pinned(sha256)
        return _served(_participant, fallback)
    return _library(open_bundle(source, sha256), fallback)


def jit(
    recipe: str | os.PathLike[str] = ".", *, tune: bool = False, fallback: Library | None = None
) -> Library:
    """Return a `Library` that compiles each candidate of a recipe on first use.

    `recipe` is a `kbundle.toml` or its folder. Compiled code is kept in the same cache as `kbundle
    build` uses, and calls follow the winners in `tuning.json`.

    With `tune`, the first call in each bucket that has no winner races the candidates on the GPU,
    and updates `tuning.json`. `fallback` is as for `load`.

    In a workload of `kbundle replay`, `check` or `tune`, naming that command's own recipe gives
    what the command is testing, as `load` does.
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
    """Make the JITs take their kernels from a bundle, in this process and its later children.

    Call this before the first launch. It does from inside a program what `kbundle run` does from
    outside. The result's `stats` counts this process's compiles, loads and misses.

    `on_miss` says what happens to a kernel that the bundle lacks: with "compile" its JIT compiles
    it as usual, and with "error" the call raises `KernelMissingError`. `sha256` is as for `load`.

    `only` lists patterns, such as "mylib.*", for the names of the kernels to serve. Other kernels
    are left to their JITs, and do not count as misses.

    `host_code` lets the bundle run code on the host, such as a compiled model's graphs. Allow that
    only for a bundle that you trust as you would a package.
    """
    from kbundle.providers.captured import activation
    from kbundle.providers.captured.options import ServeOptions

    return activation.serve(ServeOptions.of(bundle, on_miss, sha256, only, host_code))


def _library(catalog: Catalog, fallback: Library | None, tuner: Observer | None = None) -> Library:
    observers = [misses.MissLog.if_wanted(catalog.name), tuner]
    return Library(Resolver(catalog, _resolver_of(fallback), [*filter(None, observers)]))


def _served(participant: session.Participant, fallback: Library | None) -> Library:
    """Return a library over the bundle that the running command gives to its workload."""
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
        raise UsageError(
            f"fallback= takes a library, not {fallback!r:.60}.",
            "Pass what `kbundle.load` or `kbundle.jit` returns.",
        )
    return fallback._resolver if fallback else None
