"""Stores finished builds on disk, by request and by what each read. A damaged entry is a miss."""

from __future__ import annotations

import hashlib
import marshal
import os

from kbundle.system.entries import replace_file
from kbundle.toolkit.reads import FOLDER, States, changes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from kbundle.system.entries import Entries
    from kbundle.toolkit.request import Request


class Product:
    """The outputs and the log of a finished build, with what it read."""

    def __init__(self, outputs: list[bytes], log: bytes, reads: Any, given: Any = None) -> None:
        self.outputs, self.log, self.reads = outputs, log, reads
        self.given = given
        """What the build read of the toolkit and the system. Only kbundle's cache keeps this."""

    def digests(self) -> list[str]:
        return [hashlib.sha256(data).hexdigest() for data in self.outputs]

    def deliver(self, request: Request) -> None:
        """Write the outputs and the depfiles that the program expects."""
        if request.from_ninja:
            _remove_earlier_build(request)
        for path, kind, data in zip(request.outputs, request.kinds, self.outputs, strict=True):
            mode = 0o777 if kind in ("library", "program") else 0o666
            replace_file(os.path.realpath(path), data, mode)
        if steps := [step for step in request.steps if step.depfile not in {"", *request.deleted}]:
            found = (label for label, state in self.reads["files"].items() if state != FOLDER)
            paths = [*map(_for_make, (*request.sources, *map(request.roots.path, found)))]
            for step in steps:
                target = step.words[step.words.index("-MT") + 1] if "-MT" in step.words else ""
                rules = [f"{target or _for_make(step.target or step.output)} : {' '.join(paths)}"]
                rules += [f"{path}:" for path in paths] if "-MP" in step.words else []
                replace_file(step.depfile, os.fsencode("".join(f"{rule}\n" for rule in rules)))


class Shelf:
    def __init__(self, entries: Entries, label: str) -> None:
        """Shelves with different labels may share `entries`, and never see each other's builds."""
        self._entries, self._label = entries, label
        self.states = States(entries, self._group("states"))

    def find(self, request: Request) -> Product | None:
        products = (
            Product(*marshal.loads(d)) for d in self._entries.values(self._group(request.key))
        )
        found = next((product for product in products if self._fits(product, request)), None)
        self.states.save()
        return found

    def put(self, key: str, product: Product) -> None:
        """Store a product under its request's `key`."""
        data = marshal.dumps((product.outputs, product.log, product.reads, product.given))
        self._entries.put(self._group(key), _digest(ascii([product.reads, product.given])), data)

    def _fits(self, product: Product, request: Request) -> bool:
        parts = filter(None, (product.reads, product.given))
        return not any(any(changes(reads, request, self.states)) for reads in parts)

    def _group(self, key: str) -> str:
        return _digest(f"{self._label} {key} {marshal.version}")


def _remove_earlier_build(request: Request) -> None:
    """Delete what is left of an earlier build, which the real ninja might take for this one's."""
    objects = {step.output for step in request.steps}.difference(request.outputs)
    for path in filter(os.path.exists, [*objects, f"{request.folder}/.ninja_log"]):
        os.unlink(path)
    for step in request.steps:
        os.makedirs(os.path.dirname(step.output), exist_ok=True)


def _for_make(path: str) -> str:
    return path.replace(" ", "\\ ").replace("#", "\\#").replace("$", "$$")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
