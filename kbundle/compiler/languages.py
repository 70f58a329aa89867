"""The registry of languages. Each is imported on first use, so a recipe pays only for its own."""

import pkgutil
from collections.abc import Iterator, Mapping
from functools import cache
from typing import TypeVar

from kbundle.compiler.backend import Backend
from kbundle.model.recipe import Language

_COMPILED = {
    "cuda": "kbundle.compiler.cuda:BACKEND",
    "triton": "kbundle.compiler.triton.backend:BACKEND",
    "cutile": "kbundle.compiler.cutile:BACKEND",
    "ptx": "kbundle.compiler.ready.ptx:BACKEND",
}
"""Where each compiled language is defined. The first is the default."""
_T = TypeVar("_T", bound=Language)
_load = cache(pkgutil.resolve_name)


class _Registry(Mapping[str, _T]):
    def __init__(self, places: Mapping[str, str], *, takes_places: bool = False) -> None:
        self._places, self._open = places, takes_places

    def __getitem__(self, name: str) -> _T:
        language: _T = _load(name if self._open and ":" in name else self._places[name])
        return language

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


LANGUAGES = _Registry[Language]({**_COMPILED, "cubin": "kbundle.compiler.ready.language:CUBINS"})
"""The languages that a recipe can name."""
BACKENDS = _Registry[Backend](_COMPILED, takes_places=True)
"""The back ends that a job can name. A job names any other back end as `module:attribute`."""
