"""Compiled graphs as host code: the entries of AOTAutograd's and Inductor's caches.

torch makes the keys and tests the guards. A bundle's entries are offered before those on disk.
"""

import json
import pickle
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import CompileContext
from torch._inductor import codecache
from torch._inductor.runtime import triton_compat

from kbundle.hooks.patching import patch
from kbundle.jits.inductor import lookups, pieces
from kbundle.jits.inductor.lookups import Lookup
from kbundle.jits.inductor.operators import Unseen, code_outside_the_key
from kbundle.jits.triton.naming import GENERATED
from kbundle.model.encoding import compact, digest
from kbundle.providers.captured.answers import Answers, HostCodeUse
from kbundle.runtime.devices.current import is_dry_run

_AUTOGRAD, _INDUCTOR = autograd_cache.AOTAutogradCache, codecache.FxGraphCache
_TRITON = "Triton's digest"
_NOT_THERE = "the bundle has none for this source, these inputs and options, and this torch and GPU"
_DIRECTIONS = "compiled_fw", "compiled_bw"
_this_thread = threading.local()
_scales: dict[str, list[int]] = {}
"""By torch's key, how many bits each dynamic size had when it was last looked up."""


def install(answers: Answers) -> None:
    _offer(answers)
    _keep(answers)
    _report(answers)
    if decided := answers.decided(GENERATED):
        # A graph that is on disk may follow other decisions, and so want other kernels.
        for kind in (_AUTOGRAD, _INDUCTOR):
            folder = kind._get_tmp_dir
            patch(kind, _get_tmp_dir=staticmethod(lambda own=folder: f"{own()}-{decided}"))


def _offer(answers: Answers) -> None:
    stock_candidates = codecache.GuardedCache.iterate_over_candidates.__func__
    stock_find = codecache.GuardedCache.find_guarded_entry.__func__
    stock_triton_key = triton_compat.triton_key

    def find(cls: Any, key: str, local: bool, remote: Any, evaluate: Any, hints: Any) -> Any:
        _scales[key] = [int(hint).bit_length() for hint in hints]
        return stock_find(cls, key, local, remote, evaluate, hints)

    def candidates(cls: Any, local: bool, remote: Any, key: str) -> Iterator[tuple[Any, ...]]:
        def distance(pair: tuple[list[int], bytes]) -> int:
            return sum(abs(a - b) for a, b in zip(pair[0], _scales.get(key, ()), strict=False))

        own = lookup.key if (lookup := lookups.by_key.get(key)) else key
        # A dynamic graph's kernels are made for the sizes that it was traced with.
        for _, content in sorted(map(_unpacked, shipped(own)), key=distance):
            if lookup:
                lookup.cause = "the bundle has it for other sizes"
            # One may name a class of the program's that has gone.
            with suppress(Exception):
                if hasattr(entry := pickle.loads(content), "guards_expr"):
                    yield entry, content, True
        if not (lookup and lookup.is_piece):
            yield from stock_candidates(cls, local, remote, key)

    def shipped(key: str | None) -> Sequence[bytes]:
        return answers.host_code(GENERATED, key) if key and _uses(answers) == "runs" else ()

    @cache
    def triton_key() -> str:
        """It hashes hundreds of megabytes. A bundle serves only the release that it has this of."""
        key = next((data.decode() for data in shipped(_TRITON)), None) or str(stock_triton_key())
        if _uses(answers) == "keeps":
            answers.note_host_code(GENERATED, _TRITON, _TRITON, "", key.encode())
        return key

    patch(codecache.GuardedCache, find_guarded_entry=classmethod(find))
    patch(codecache.GuardedCache, iterate_over_candidates=classmethod(candidates))
    patch(triton_compat, triton_key=triton_key)
    patch(codecache, ["triton_key"], triton_key=triton_key)


def _keep(answers: Answers) -> None:
    def keep(kind: Any, save: str) -> None:
        stock_save, stock_write = getattr(kind, save), kind._write_to_local_cache

        def saving(key: str, entry: Any, *rest: Any, **named: Any) -> None:
            _this_thread.entry = entry
            try:
                stock_save(key, entry, *rest, **named)
            finally:
                _this_thread.entry = None

        def write(key: str, content: bytes) -> None:
            if (entry := getattr(_this_thread, "entry", None)) and _uses(answers) == "keeps":
                _ship(answers, key, entry, content)
            stock_write(key, content)

        patch(kind, **{save: staticmethod(saving)}, _write_to_local_cache=staticmethod(write))

    keep(_AUTOGRAD, "save")
    keep(_INDUCTOR, "_save_graph")


def _ship(answers: Answers, key: str, entry: Any, content: bytes) -> None:
    lookup, scales = (
        lookups.by_key.get(key) or Lookup(lookups.current_name(), key),
        _scales.get(key),
    )
    if cause := _why_not_shipped(entry):
        answers.note_tracing(GENERATED, lookup.name, None, cause)
    elif lookup.key and lookup.may_ship is not False:
        variant = f"{digest(entry.guards_expr)[:16]}/{scales or ''}"
        data = compact(scales or []) + b"\n" + content
        ship = partial(answers.note_host_code, GENERATED, lookup.name, lookup.key, variant, data)
        ship() if lookup.may_ship else lookup.waiting.append(ship)


def _unpacked(data: bytes) -> tuple[list[int], bytes]:
    scales, _, content = data.partition(b"\n")
    return json.loads(scales), content


def _report(answers: Answers) -> None:
    stock_key, stock_trace = autograd_cache.autograd_cache_key, aot_autograd.create_aot_state

    def autograd_cache_key(module: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
        lookup, is_used = lookups.begin(), _uses(answers) != "none"
        try:
            with pieces.cacheable(lookup) if is_used else nullcontext():
                key, lines = stock_key(module, inputs, *rest, **named)
        except Exception as error:
            lookup.cause = f"torch cannot cache it ({_in_one_line(error):.200})"
            raise
        if is_used:
            key += "_piece" * lookup.is_piece
            lookup.cause, lookups.by_key[key] = _NOT_THERE, lookup
            try:
                lookup.key = key + code_outside_the_key(getattr(module, "gm", module), inputs)
            except Unseen as cause:
                lookup.cause = str(cause)
        return key, lines

    def create_aot_state(*args: Any, **kwargs: Any) -> Any:
        # Inductor traces its own patterns too, in the course of a graph.
        if CompileContext.current_compile_id() and not (lookup := lookups.current()).is_traced:
            lookup.is_traced = True
            if _has_gpu():
                answers.note_tracing(GENERATED, lookup.name, lookup.key, lookup.cause)
        return stock_trace(*args, **kwargs)

    patch(autograd_cache, autograd_cache_key=autograd_cache_key)
    patch(aot_autograd, create_aot_state=create_aot_state)


def _why_not_shipped(entry: Any) -> str | None:
    bundled = (getattr(getattr(entry, name, None), "result", None) for name in _DIRECTIONS)
    if any("async_compile.cpp" in getattr(part, "source_code", "") for part in (entry, *bundled)):
        return "it has C++ for the CPU that it was made on"
    return None


def _in_one_line(error: Exception) -> str:
    return " ".join(re.sub(" at 0x[0-9a-f]+", "", str(error)).split())


def _uses(answers: Answers) -> HostCodeUse:
    return use if (use := answers.use_of_host_code()) != "none" and _has_gpu() else "none"


def _has_gpu() -> bool:
    return is_dry_run() or bool(torch.cuda.is_available())
