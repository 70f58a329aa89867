"""Decides where a dry workload's writes are real, and where its unwritable caches move to."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import filterfalse
from pathlib import Path
from string import Template

from kbundle.compiler import cache
from kbundle.hooks.table import JITS
from kbundle.model.errors import UsageError

SHARED_MEMORY = Path("/dev/shm")
_DEFAULT_FOLDERS = {
    "TMPDIR": "/tmp",
    "XDG_CACHE_HOME": "$HOME/.cache",
    cache.VARIABLE: "$XDG_CACHE_HOME/kbundle",
    "HF_HOME": "$XDG_CACHE_HOME/huggingface",
    "HUGGINGFACE_HUB_CACHE": "$HF_HOME/hub",
    "HF_HUB_CACHE": "$HUGGINGFACE_HUB_CACHE",
    "HF_XET_CACHE": "$HF_HOME/xet",
    "HF_ASSETS_CACHE": "$HF_HOME/assets",
    "HF_DATASETS_CACHE": "$HF_HOME/datasets",
    "HF_MODULES_CACHE": "$HF_HOME/modules",
    "PIP_CACHE_DIR": "$XDG_CACHE_HOME/pip",
    "UV_CACHE_DIR": "$XDG_CACHE_HOME/uv",
    "TORCH_HOME": "$XDG_CACHE_HOME/torch",
    "TORCH_EXTENSIONS_DIR": "$XDG_CACHE_HOME/torch_extensions",
    "TORCHINDUCTOR_CACHE_DIR": "$TMPDIR",
    "PYTORCH_KERNEL_CACHE_PATH": "$XDG_CACHE_HOME/torch/kernels",
    "FLAGGEMS_CACHE_DIR": "$HOME",
    **{jit.cache_variable: "$HOME" for jit in JITS.values() if jit.cache_variable},
}
"""The variables that name a cache, each with the folder that the cache is in by default."""
_READ_IN_PLACE = ("HF_HOME", "HUGGINGFACE_HUB_CACHE", "TORCH_HOME")
"""The variables whose folders never move, since they hold tokens, settings or stores."""
_STORES = {
    f"${cache.VARIABLE}": "kbundle",
    "$HF_HUB_CACHE": "huggingface_hub",
    "$HF_XET_CACHE": "hf_xet",
    "$PIP_CACHE_DIR": None,
    "$TORCH_HOME/hub": "torch",
    "$UV_CACHE_DIR": None,
}
"""The *stores*: folders of downloads and compiled code, in which writes are real.

A missing store is created if the package listed beside it is installed.
"""
_MODEL_FOLDERS = frozenset({"blobs", "checkpoints", "snapshots"})


@dataclass(frozen=True)
class Places:
    """The paths that matter to one dry workload. All are absolute, and pass through no link."""

    scratch: Path
    """kbundle's own folder for this run."""
    start: Path
    """The workload's working folder."""
    kept: tuple[Path, ...]
    """Where writes are real: the scratch folder, the stores, and what `writes` names."""
    named: tuple[Path, ...]
    """Paths that the workload's command and variables mention, so it may well write there."""
    caches: Mapping[str, Path]
    models: tuple[Path, ...]
    """The stores of models whose existing files are guarded, which are those not in `writes`.

    They need a guard because a program may save a model where it loaded it from.
    """
    began: int = field(default_factory=time.time_ns)

    @classmethod
    def of(
        cls,
        command: Sequence[str],
        start: Path,
        environment: Mapping[str, str],
        scratch: Path,
        writes: Sequence[Path],
    ) -> "Places":
        found = {"HOME": environment.get("HOME") or os.path.expanduser("~")}
        for variable, usual in _DEFAULT_FOLDERS.items():
            found[variable] = environment.get(variable) or Template(usual).substitute(found)
        caches = {variable: _real(path, start) for variable, path in found.items()}
        start, scratch = _real(start), _real(scratch)
        own = start, caches["HOME"], caches["TMPDIR"]
        # A store that is set to the project's folder, or to one above it, must not expose that.
        stores = (s for s in _stores(found, start) if not any(p.is_relative_to(s) for p in own))
        words = (word.rpartition("=")[2] for word in (*command, *environment.values()))
        named = (_real(word, start) for word in words if "/" in word and os.pathsep not in word)
        kept = scratch, *stores, *writes
        stores_of_models = caches["HF_HUB_CACHE"], _real(caches["TORCH_HOME"] / "hub")
        unnamed = (s for s in stores_of_models if not any(map(s.is_relative_to, writes)))
        models = tuple(store for store in unnamed if store in kept)
        return cls(scratch, start, kept, (*own, Path("/var/tmp"), *named), caches, models)

    @property
    def has_downloads(self) -> bool:
        return any(next(store.glob("*"), None) for store in self.models)

    def is_downloaded(self, path: Path) -> bool:
        """Whether this is a model's file that was fetched before this run, and must not change."""
        inside = next((path.relative_to(s) for s in self.models if s in path.parents), Path())
        if _MODEL_FOLDERS.isdisjoint(inside.parts) or path.suffix in (".incomplete", ".partial"):
            return False
        with suppress(OSError):
            return path.lstat().st_ctime_ns < self.began
        return False

    def variables(self, lets_write: Callable[[Path], bool]) -> dict[str, str]:
        """Return environment variables that move each unwritable cache into the scratch folder."""
        moved = {
            variable: self.scratch / variable.lower()
            for variable in _DEFAULT_FOLDERS
            if variable not in _READ_IN_PLACE and not lets_write(self.caches[variable])
        }
        for folder in moved.values():
            folder.mkdir(exist_ok=True)
        # If XDG_CACHE_HOME moves, the caches that default to a folder inside it must stay put.
        inside = (v for v, usual in _DEFAULT_FOLDERS.items() if usual.startswith("$XDG_CACHE_HOME"))
        pinned = {variable: self.caches[variable] for variable in inside}
        variables = pinned | moved if "XDG_CACHE_HOME" in moved else moved
        return {variable: str(folder) for variable, folder in variables.items()}


@contextmanager
def existing(writes: Sequence[str]) -> Iterator[list[Path]]:
    """Create the paths in `writes` that are missing, and yield the real paths of them all.

    The kernel can grant access only to what exists. A name with an extension becomes a file, which
    is removed again if it stays empty.
    """
    made = []
    try:
        for text in filterfalse(os.path.exists, writes):
            if re.search(r"[$*?]|/~", text):
                cause = f"`writes` names {text}, which does not exist."
                raise UsageError(cause, "It takes no pattern or variable, so name the folder.")
            is_file, path = os.path.splitext(text)[1], _real(text)
            try:
                (path.parent if is_file else path).mkdir(parents=True, exist_ok=True)
                if is_file:
                    path.touch()
                    made.append(path)
            except OSError as error:
                cause = f"`writes` names {text}, which cannot be made: {error.strerror}."
                raise UsageError(cause, "Name a path that you can write.") from None
        yield [*map(_real, writes)]
    finally:
        for path in made:
            with suppress(OSError):
                if not path.stat().st_size:
                    path.unlink()


def _stores(variables: Mapping[str, str], start: Path) -> Iterator[Path]:
    for template, package in _STORES.items():
        store = _real(Template(template).substitute(variables), start)
        if package and find_spec(package):
            with suppress(OSError):
                store.mkdir(parents=True, exist_ok=True)
        if os.path.isdir(store):
            yield store


def _real(path: str | Path, start: Path = Path()) -> Path:
    return Path(os.path.realpath(start / os.path.expanduser(path)))
