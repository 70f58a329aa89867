"""The registry of languages. Each is imported on first use, so a recipe pays only for its own."""

import importlib
from collections.abc import Iterator, Mapping
from functools import cache

from kbundle.compiler.backend import Backend

_MODULES = {
    "cuda": "kbundle.compiler.cuda",
    "triton": "kbundle.compiler.triton",
    "cutile": "kbundle.compiler.cutile",
}
"""The module that defines each language's `BACKEND`. The first is the default."""


class _Registry(Mapping[str, Backend]):
    def __getitem__(self, name: str) -> Backend:
        return _load(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


@cache
def _load(name: str) -> Backend:
    backend: Backend = importlib.import_module(_MODULES[name]).BACKEND
    return backend


LANGUAGES: Mapping[str, Backend] = _Registry()
