"""The registry of languages. Each is imported on first use, so a recipe pays only for its own."""

import importlib
from collections.abc import Iterator, Mapping
from functools import cache

from kbundle.compiler.backend import Backend

_MODULES = {
    "cuda": "kbundle.compiler.cuda",
    "triton": "kbundle.compiler.triton.backend",
    "cutile": "kbundle.compiler.cutile",
}
"""The module that defines each language's `BACKEND`. The first is the default."""
_UNNAMED = {"captured": "kbundle.compiler.captured.backend"}


class _Registry(Mapping[str, Backend]):
    def __init__(self, modules: Mapping[str, str]) -> None:
        self._modules = modules

    def __getitem__(self, name: str) -> Backend:
        return _load(self._modules[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


@cache
def _load(module: str) -> Backend:
    backend: Backend = importlib.import_module(module).BACKEND
    return backend


LANGUAGES: Mapping[str, Backend] = _Registry(_MODULES)
"""Those that a recipe can name."""
BACKENDS: Mapping[str, Backend] = _Registry(_MODULES | _UNNAMED)
"""Those that a job can name."""
