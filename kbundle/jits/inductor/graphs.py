"""Ships and serves compiled graphs, which are the entries of AOTAutograd's and Inductor's caches.

A bundle's entries are found by kbundle's keys and offered before those on disk, and torch tests
their guards. While they are recorded, torch is given kbundle's keys in place of its own, so an
entry of AOTAutograd's names Inductor's entries by keys that mean the same in production.
"""

import json
import os
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import CompileContext
from torch._inductor import codecache, compile_fx, output_code
from torch._inductor.runtime import triton_compat
from torch.utils._python_dispatch import _disable_current_modes

from kbundle.hooks.patching import patch
from kbundle.jits.inductor import entries, lookups, pieces
from kbundle.jits.inductor.lookups import Lookup
from kbundle.jits.triton.naming import GENERATED
from kbundle.model.builds import Build
from kbundle.model.encoding import compact, digest
from kbundle.providers.captured.answers import Answers, Mode
from kbundle.runtime.devices.current import is_dry_run

_AUTOGRAD, _INDUCTOR = autograd_cache.AOTAutogradCache, codecache.FxGraphCache
_OWN_KEY = re.compile("[0-9a-f]{32}")
_UNTIL = ", which it does once the backward pass has run"
_by_key: dict[str, Lookup] = {}
"""Each look-up, by the key that torch was given for it."""


def install(answers: Answers) -> None:
    _make_keys(answers)
    _offer(answers)
    _observe(answers)
    _report(answers)
    _keep(answers)
    if decided := answers.decided:
        # A graph that is on disk may follow other decisions, and so want other kernels.
        for kind in (_AUTOGRAD, _INDUCTOR):
            folder = kind._get_tmp_dir
            patch(kind, _get_tmp_dir=staticmethod(lambda own=folder: f"{own()}-{decided}"))


def _make_keys(answers: Answers) -> None:
    stock_autograd, stock_inductor = autograd_cache.autograd_cache_key, _INDUCTOR.prepare_key
    stock_dumps, stock_triton = codecache.FxGraphCachePickler.dumps, triton_compat.triton_key

    def dumps(self: Any, value: Any) -> Any:
        data = stock_dumps(self, value)
        if isinstance(value, codecache.FxGraphHashDetails) and _mode(answers) >= Mode.LOAD:
            is_outer = isinstance(value, autograd_cache.AOTAutogradCacheDetails)
            (lookups.current() if is_outer else lookups.current("Inductor")).learn(value, self)
        return data

    def chosen(lookup: Lookup, key: str) -> str:
        if lookup.build.key:
            is_kept = _mode(answers) is Mode.RECORD
            _by_key[key := lookup.build.key if is_kept else key + "_piece" * lookup.is_piece] = (
                lookup
            )
        return key

    def autograd_key(*args: Any, **kwargs: Any) -> Any:
        lookup = lookups.begin()
        try:
            with pieces.cacheable(lookup) if _mode(answers) >= Mode.LOAD else nullcontext():
                key, lines = stock_autograd(*args, **kwargs)
        except Exception as error:
            lookup.cause, lookup.is_piece, lookup.held = _uncacheable(error), False, None
            raise
        return chosen(lookup, key), lines

    def inductor_key(*args: Any, **kwargs: Any) -> Any:
        lookup = lookups.begin("Inductor")
        found, facts = stock_inductor(*args, **kwargs)
        if not found and not (outer := lookups.current()).cause:
            outer.cause = _uncacheable(facts.get("cache_bypass_reason"))
        return found and (chosen(lookup, found[0]), found[1]), facts

    @cache
    def triton_key() -> str:
        """Take Triton's digest from the bundle, since computing it hashes hundreds of megabytes.

        That is safe because a bundle serves only the release of Triton that it was made with.
        """
        build, mode = Build.of(GENERATED, "Triton's digest", {"of": "Triton"}), _mode(answers)
        shipped = answers.get(build) if mode is Mode.LOAD else ()
        key = shipped[0].read("digest").decode() if shipped else str(stock_triton())
        if mode is Mode.RECORD:
            answers.put(build.giving("", digest=key.encode()))
        return key

    patch(codecache.FxGraphCachePickler, dumps=dumps)
    patch(autograd_cache, autograd_cache_key=autograd_key)
    patch(_INDUCTOR, prepare_key=staticmethod(inductor_key))
    patch(triton_compat, triton_key=triton_key)
    patch(codecache, ["triton_key"], triton_key=triton_key)


def _offer(answers: Answers) -> None:
    stock_candidates = codecache.GuardedCache.iterate_over_candidates.__func__
    stock_find = codecache.GuardedCache.find_guarded_entry.__func__
    stock_load = output_code.CompiledFxGraph.after_deserialization

    def find(cls: Any, key: str, local: bool, remote: Any, evaluate: Any, hints: Any) -> Any:
        if is_named := _OWN_KEY.fullmatch(key) and _mode(answers) is Mode.LOAD:
            _by_key[key] = Lookup(replace(Build.of(GENERATED, "", {}, "Python"), key=key), "")
        if lookup := _by_key.get(key):
            lookup.sizes = [*map(int, hints)]
        found = stock_find(cls, key, local, remote, evaluate, hints)
        if is_named and found[0] is None:
            lookups.current().cause = _by_key[key].cause or "the bundle lacks Inductor's part of it"
        return found

    def candidates(cls: Any, local: bool, remote: Any, key: str) -> Iterator[tuple[Any, ...]]:
        mode, lookup = _mode(answers), _by_key.get(key)
        if lookup:
            found = answers.get(lookup.build) if mode is Mode.LOAD else lookups.made[key]
            # A program that has emptied torch's cache expects a trace for the sizes of this call.
            if mode is Mode.RECORD and not os.path.isdir(cls._get_tmp_dir_for_key(key)):
                found = []
            builds = _with(kind := "graph" if issubclass(cls, _AUTOGRAD) else "code", found)
            lookup.floats = next(
                (json.loads(b.read("floats")) for b in _with("floats", found)), None
            )
            # A dynamic graph's kernels are made for the sizes that it was traced with.
            for build in sorted(builds, key=lambda build: _distance(build, lookup.sizes)):
                try:
                    entry = pickle.loads(content := build.read(kind))
                except Exception as error:
                    lookup.cause = f"it does not unpickle here ({_in_one_line(error)})"
                    continue
                if hasattr(entry, "guards_expr"):
                    yield entry, content, True
        if not (lookup and (lookup.is_piece or mode is Mode.RECORD)):
            yield from stock_candidates(cls, local, remote, key)

    def after_deserialization(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock_load(*args, **kwargs)
        except OSError as error:
            lookups.current().cause = f"Inductor's folder cannot take its code ({error.strerror})"
            raise

    patch(codecache.GuardedCache, find_guarded_entry=classmethod(find))
    patch(codecache.GuardedCache, iterate_over_candidates=classmethod(candidates))
    patch(output_code.CompiledFxGraph, after_deserialization=after_deserialization)


def _observe(answers: Answers) -> None:
    """Watch for foreign code while torch traces, and in its passes if any is registered."""

    def watch(owner: Any, name: str, cache: str = "AOTAutograd", always: bool = False) -> None:
        stock = getattr(owner, name)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if _mode(answers) is not Mode.RECORD:
                return stock(*args, **kwargs)
            try:
                with (lookup := lookups.current(cache)).watched(always):
                    return stock(*args, **kwargs)
            except TensorifyScalarRestartAnalysis:
                if not (lookup.cause or lookup.unseen):
                    floats = sorted(TensorifyState.force_specializations)
                    answers.put(lookup.build.giving(digest(floats), floats=compact(floats)))
                raise

        patch(owner, **{name: watched})

    watch(compile_fx, "run_pre_grad_passes")
    watch(aot_autograd, "create_aot_state", always=True)
    watch(aot_autograd, "aot_stage1_graph_capture", always=True)
    watch(aot_autograd, "aot_stage2_compile")
    watch(compile_fx, "fx_codegen_and_compile", "Inductor")


def _report(answers: Answers) -> None:
    stock_trace, stock_compile = aot_autograd.create_aot_state, aot_autograd.aot_stage2_compile

    def create_aot_state(*args: Any, **kwargs: Any) -> Any:
        if floats := lookups.current().floats:
            TensorifyState.force_specializations.update(floats)
            raise TensorifyScalarRestartAnalysis
        return stock_trace(*args, **kwargs)

    def aot_stage2_compile(*args: Any, **kwargs: Any) -> Any:
        """Report a traced graph. A trace that Dynamo gives up and restarts is not reported."""
        lookup, is_kept = lookups.current(), _mode(answers) is Mode.RECORD
        compiled = stock_compile(*args, **kwargs)
        if CompileContext.current_compile_id() and not lookup.is_traced and _has_gpu():
            lookup.is_traced = True
            if is_kept and not lookup.cause:
                Finalize(None, if_unsaved, (lookup, args[0].needs_autograd), exitpriority=0)
            else:
                answers.put(lookup.build.failing(lookup.cause))
        return compiled

    def if_unsaved(lookup: Lookup, has_backward: bool) -> None:
        if not lookups.made[lookup.build.key]:
            never = "torch never saved it" + has_backward * _UNTIL
            answers.put(lookup.build.failing(lookup.cause or lookup.unseen or never))

    patch(aot_autograd, create_aot_state=create_aot_state, aot_stage2_compile=aot_stage2_compile)


def _keep(answers: Answers) -> None:
    def keeping(stock_write: Callable[[str, bytes], None]) -> Any:
        def write(key: str, content: bytes) -> None:
            if _mode(answers) is Mode.RECORD and (lookup := _by_key.get(key)):
                # Under torch's fake mode, a constant would be unpickled as a fake tensor.
                with _disable_current_modes():
                    lookup.ship(answers, build := _build_of(lookup, content))
                lookup.cause = build.cause
            stock_write(key, content)

        return staticmethod(write)

    for kind in (_AUTOGRAD, _INDUCTOR):
        patch(kind, _write_to_local_cache=keeping(kind._write_to_local_cache))


def _build_of(lookup: Lookup, content: bytes) -> Build:
    entry = pickle.loads(content)
    directions: Iterator[Any] = (
        getattr(entry, name, None) for name in ("compiled_fw", "compiled_bw")
    )
    parts = [d.fx_graph_cache_info[0] for d in directions if hasattr(d, "fx_graph_cache_info")]
    causes = (lookup.cause, lookup.unseen, *(_by_key[key].cause for key in parts))
    if cause := next(filter(None, causes), None):
        return lookup.build.failing(cause)
    data, sources = entries.cleaned(entry)
    if any("async_compile.cpp" in source for source in sources):
        return lookup.build.failing("it has C++ for the CPU that it was made on")
    guards, sizes = digest(entry.guards_expr), json.dumps(lookup.sizes)
    kind = "code" if isinstance(entry, output_code.CompiledFxGraph) else "graph"
    made = lookup.build.giving(digest([parts, sources]), **{kind: data})
    return replace(made, guards=guards, variant=sizes)


def _with(kind: str, builds: Sequence[Build]) -> list[Build]:
    return [build for build in builds if any(item.kind == kind for item in build.artifacts)]


def _distance(build: Build, sizes: list[int]) -> int:
    pairs = zip(json.loads(build.variant), sizes, strict=False)
    return sum(abs(shipped.bit_length() - size.bit_length()) for shipped, size in pairs)


def _uncacheable(reason: object) -> str:
    return f"torch cannot cache it ({_in_one_line(reason)})"


def _in_one_line(error: object) -> str:
    return " ".join(re.sub(r" at 0x[0-9a-f]+|/\S*/", "", str(error)).split())[:200]


def _mode(answers: Answers) -> Mode:
    return mode if (mode := answers.mode) > Mode.OFF and _has_gpu() else Mode.OFF


def _has_gpu() -> bool:
    return is_dry_run() or bool(torch.cuda.is_available())
