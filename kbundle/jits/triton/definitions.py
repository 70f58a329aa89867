"""Gathers the definitions that a call needs, and caches them until something they read changes."""

from dataclasses import dataclass
from typing import Any

from triton import knobs

from kbundle.jits.triton.classes import class_place, define_class
from kbundle.jits.triton.functions import Watched, define_function, function_place
from kbundle.jits.triton.naming import Uncapturable
from kbundle.jits.triton.values import Encoder
from kbundle.model.definitions import Definitions

_MAX_KEPT = 64


@dataclass(frozen=True)
class Gathered:
    definitions: Definitions
    watched: Watched
    encoder: Encoder
    roots: list[Any]
    """The constants, kept alive so that no other object reuses an `id` in the cache's key."""


def gather(kernel: Any, constants: list[Any]) -> Gathered:
    """Return the definitions of a kernel and of all that it reads.

    `constants` are the functions and classes that the call's arguments name, in order.
    """
    # Cache on the function: a weak dictionary would hash it, which makes Triton read its source.
    kept: dict[object, Gathered] = vars(kernel).setdefault("_kbundle_gathered", {})
    key = knobs.compilation.allow_non_constexpr_globals, *map(id, constants)
    if (found := kept.get(key)) is None or not found.encoder.reads.unchanged():
        if len(kept) >= _MAX_KEPT:
            kept.clear()
        found = kept[key] = _gather(kernel, constants)
    return found


def _gather(kernel: Any, constants: list[Any]) -> Gathered:
    encoder, watched = Encoder(), Watched()
    entry, *_ = [encoder.encode(root) for root in (kernel, *constants)]
    defined, places = {}, {}
    for name, item in encoder.named:  # It grows as definitions name others.
        places[name] = class_place(item) if isinstance(item, type) else function_place(item)
        try:
            if isinstance(item, type):
                defined[name] = define_class(item, encoder)
            else:
                defined[name] = define_function(item, encoder, watched)
        except Uncapturable as error:
            raise Uncapturable(f"{name}: {error}", *places[name]) from None
    places = {name: (file, 1) for name, file in encoder.modules.items()} | places
    definitions = Definitions.of({"kernel": entry, "defined": defined}, places)
    return Gathered(definitions, watched, encoder, constants)
