"""A home folder for one dry run, so that made-up times stay out of the user's caches.

The workload reads all that is in the real home. Visible entries and stores of downloads are links,
so writes reach them. Hidden folders are mirrored, so writes there end with the run.

A mirror must be quick whatever the home holds. So these are links too, and are not protected:

- A file over 1 MiB, or a database over 32 MiB.
- A folder of over 128 entries, or over four levels down.
- All that comes after 400 entries or 48 MiB. Known tuners' folders go first, then the shallowest.
- Outside the caches, what only its owner may read: a credential that is renewed must be kept.

Nor is a cache protected that is named by a variable of its own, or found without `HOME`. A download
into a hidden folder that is not a known store is dropped. `shutil.rmtree` refuses a link, as
`~/out` is, and removing the link leaves the real entry.
"""

import heapq
import os
import pwd
import shutil
import stat
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

_MOST_ENTRIES, _MOST_IN_FOLDER, _MOST_DEPTH = 400, 128, 4
_MOST_BYTES, _MOST_IN_FILE, _MOST_IN_DATABASE = 48 << 20, 1 << 20, 32 << 20

_XDG = {
    "XDG_CACHE_HOME": ".cache",
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
}
_TUNERS = (".flaggems", ".triton", ".tilelang")
_STORES = (
    *(".cargo", ".conda", ".npm", ".nvm", ".pyenv", ".rustup", ".venv", ".virtualenvs"),
    *(".local/bin", ".local/lib", ".local/share/uv", ".keras", ".ollama", ".torch"),
)
_CACHED_STORES = ("clip", "kagglehub", "modelscope", "pypoetry", "torch_extensions", "whisper")
_STORE_VARIABLES = {
    "huggingface": "HF_HOME",
    "kbundle": "KBUNDLE_CACHE",
    "pip": "PIP_CACHE_DIR",
    "torch": "TORCH_HOME",
    "uv": "UV_CACHE_DIR",
}
"""Cached stores that can be named, so that even a first download goes straight to its place."""


@contextmanager
def private_home(scratch: Path, inherited: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Yields the variables to add to `inherited`. Leave it once the workload's processes are gone.

    What it made of visible entries, stores and credentials is then moved to the real home.
    """
    real, shadow = _real_home(inherited), scratch.absolute() / "home"
    variables = {"HOME": str(shadow)}
    roots = {real: shadow, real / ".local": shadow / ".local"}
    roots |= {real / usual: shadow / usual for usual in _XDG.values()}
    for variable in _XDG:
        if (named := Path(inherited.get(variable, ""))).is_absolute():
            variables[variable] = str(
                roots.setdefault(named, scratch.absolute() / variable.lower())
            )
    cache = Path(inherited["XDG_CACHE_HOME"]) if "XDG_CACHE_HOME" in variables else real / ".cache"
    caches = {cache, real / ".cache"}

    stores = {real / name: shadow / name for name in _STORES}
    for folder in caches:
        stores |= {folder / n: roots[folder] / n for n in (*_CACHED_STORES, *_STORE_VARIABLES)}
    # Traces name the files of kernels, so the user's packages must keep their real paths.
    places = {"PYTHONUSERBASE": real / ".local"}
    if os.access(real, os.W_OK) or os.access(cache, os.W_OK):
        places |= {variable: cache / name for name, variable in _STORE_VARIABLES.items()}
    variables |= {name: str(path) for name, path in places.items() if not inherited.get(name)}

    mirror = _Mirror(real, roots, caches, set(stores))
    mirror.fill()
    try:
        yield variables
    finally:
        _follow_renames(real, shadow)
        visible = {real / path.name: path for path in _visible(shadow)}
        for kept, made in (stores | mirror.private | visible).items():
            try:
                _keep(made, kept, real, shadow)
            except OSError as error:
                warnings.warn(f"kbundle: a dry run's {kept} is lost: {error}", stacklevel=1)


def _real_home(inherited: Mapping[str, str]) -> Path:
    """With no `HOME`, programs ask the user database."""
    if home := inherited.get("HOME"):
        return Path(home).absolute()
    with suppress(KeyError):
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    return Path("/nonexistent")


class _Mirror:
    """Fills the shadow of each root. What it does not mirror or copy, it links."""

    def __init__(
        self, home: Path, roots: Mapping[Path, Path], caches: set[Path], stores: set[Path]
    ) -> None:
        self._home, self._roots, self._stores = home, roots, stores
        self._tuners = {home / name for name in _TUNERS}
        self._caches = caches | self._tuners
        self._entries, self._bytes = _MOST_ENTRIES, _MOST_BYTES
        self._waiting: list[tuple[bool, int, Path, Path, bool]] = []
        self.private: dict[Path, Path] = {}
        """The link to each credential. Renewing one may replace the link, not write through it."""

    def fill(self) -> None:
        for shadow in self._roots.values():
            shadow.mkdir(mode=0o700, parents=True, exist_ok=True)
        for real, shadow in self._roots.items():
            self._add(real, shadow, _names(real) or [], 0, real in self._caches, later=True)
        while self._waiting:
            later, depth, real, shadow, cached = heapq.heappop(self._waiting)
            room = min(self._entries, _MOST_IN_FOLDER)
            names = _names(real, room + 1) if room > 0 else None
            if names is None or len(names) > room:
                self._entries -= 8  # Looking took time too.
                shadow.symlink_to(real)
            else:
                self._entries -= len(names)
                shadow.mkdir()
                self._add(real, shadow, names, depth, cached, later=later)

    def _add(
        self, folder: Path, to: Path, names: list[str], depth: int, cached: bool, *, later: bool
    ) -> None:
        for name in names:
            real, shadow = folder / name, to / name
            if self._roots.get(real) == shadow:
                continue
            in_cache = cached or real in self._caches
            found = None if self._is_shared(real) else _status(real)
            if not found:
                shadow.symlink_to(real)
            elif not (in_cache or found.st_mode & 0o077):
                shadow.symlink_to(real)
                self.private[real] = shadow
            elif stat.S_ISDIR(found.st_mode) and depth < _MOST_DEPTH:
                waits = later and real not in self._tuners
                heapq.heappush(self._waiting, (waits, depth + 1, real, shadow, in_cache))
            elif not (stat.S_ISREG(found.st_mode) and self._copy(real, shadow, found)):
                shadow.symlink_to(real)

    def _is_shared(self, real: Path) -> bool:
        return real in self._stores or (real.parent == self._home and real.name[0] != ".")

    def _copy(self, real: Path, shadow: Path, found: os.stat_result) -> bool:
        size = found.st_size
        database, _, ending = shadow.name.rpartition("-")
        if database and ending in ("wal", "shm", "journal"):
            # A copied database would damage the real one through a shared journal.
            wanted = not shadow.with_name(database).is_symlink()
        else:
            is_database = real.suffix in (".db", ".sqlite", ".sqlite3")
            wanted = size <= min(_MOST_IN_DATABASE if is_database else _MOST_IN_FILE, self._bytes)
        if not wanted:
            return False
        try:
            # Quicker than `copy2`, which asks for the status again and again.
            shadow.write_bytes(real.read_bytes())
            shadow.chmod(stat.S_IMODE(found.st_mode))
            os.utime(shadow, ns=(found.st_atime_ns, found.st_mtime_ns))
        except OSError:
            shadow.unlink(missing_ok=True)
            return False
        self._bytes -= size
        return True


def _names(folder: Path, most: int | None = None) -> list[str] | None:
    """Sorted, so that a database comes before its journal. None if it cannot be listed."""
    with suppress(OSError), os.scandir(folder) as entries:
        return sorted(entry.name for entry in islice(entries, most))
    return None


def _status(path: Path) -> os.stat_result | None:
    """Through links, since a cache is often a link to a larger disk."""
    with suppress(OSError):
        return path.stat()
    return None


def _visible(home: Path) -> list[Path]:
    return [home / name for name in _names(home) or [] if name[0] != "."]


def _follow_renames(real: Path, shadow: Path) -> None:
    """After `mv ~/log ~/log.old`, a new `~/log` must not overwrite what the link still means."""
    links = {path.name: path.readlink() for path in _visible(shadow) if path.is_symlink()}
    moves = {
        target: real / name
        for name, target in links.items()
        if target.parent == real and target.name[0] != "." and links.get(target.name) != target
    }
    # In a rotation, a name must be vacated before it is taken.
    while free := [source for source, to in moves.items() if to not in moves]:
        for source in free:
            to = moves.pop(source)
            with suppress(OSError):
                source.rename(to)
                (shadow / to.name).unlink()


def _keep(made: Path, kept: Path, real: Path, shadow: Path) -> None:
    """Move what the workload made to the real home, over what it replaced."""
    if made.is_symlink():
        if (target := made.readlink()).is_relative_to(shadow):
            target = real / target.relative_to(shadow)
        if target != kept and (kept.is_symlink() or not kept.exists()):
            kept.unlink(missing_ok=True)
            kept.symlink_to(target)
    elif made.is_dir() and kept.is_dir():
        for entry in list(made.iterdir()):
            _keep(entry, kept / entry.name, real, shadow)
    elif made.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(made, kept)
