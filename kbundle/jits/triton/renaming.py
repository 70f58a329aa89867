"""Renames the modules in a description, for code whose module name depends on its location."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from kbundle.jits.triton.naming import GENERATED
from kbundle.model.definitions import Definitions
from kbundle.model.encoding import digest
from kbundle.model.specializations import Specialization

_NAMES = ("text", "defined", "module", "kernel")
"""The keys under which a description names a module."""


def anonymous(definitions: Definitions) -> tuple[str, list[str]] | None:
    parts = defaultdict(list)
    for module, part in _parts(definitions.payload):
        parts[module].append(part)
    if GENERATED in parts:
        return None
    erase = _renamer(dict.fromkeys(parts, ""))
    marks = {name: sorted(digest(_mapped(p, erase)) for p in own) for name, own in parts.items()}
    return digest(sorted(marks.values()))[:16], sorted(marks, key=marks.__getitem__)


def renamed(wanted: Specialization, modules: Mapping[str, str]) -> Specialization:
    rename = _renamer(modules)
    payload = _mapped(wanted.definitions.payload, rename)
    payload["defined"] = {rename(name): item for name, item in payload["defined"].items()}
    call = _mapped(wanted.to_json(), rename), Definitions.of(payload, {}), wanted.target.sm
    return replace(Specialization.from_json(*call), assembler=wanted.assembler)


def _parts(node: Any) -> Iterator[tuple[str, Any]]:
    """Yield each definition and each module that is read, paired with its module's name."""
    if isinstance(node, dict):
        if "kind" in node and isinstance(node.get("module"), str):
            yield node["module"], node
        elif isinstance(node.get("module"), dict) and isinstance(node.get("text"), str):
            yield node["text"], node
    for item in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _parts(item)


def _renamer(modules: Mapping[str, str]) -> Callable[[str], str]:
    names = "|".join(map(re.escape, sorted(modules, key=len, reverse=True)))
    return partial(re.compile(rf"(?<![\w.])({names})(?=\.|$)").sub, lambda m: modules[m[1]])


def _mapped(node: Any, rename: Callable[[str], str], key: str = "") -> Any:
    if isinstance(node, dict):
        return {name: _mapped(item, rename, name) for name, item in node.items()}
    if isinstance(node, list):
        return [_mapped(item, rename) for item in node]
    return rename(node) if key in _NAMES and isinstance(node, str) else node
