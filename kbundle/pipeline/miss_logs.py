"""Reads the miss logs that a recipe lists, and tells whether a bundle was made from them.

A bundle keeps a short digest of each logged request that `prune` read, whether or not it could be
served. So `check` notices a new line, and is not troubled by a line that has been removed.
"""

import glob
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kbundle.bundle.reader import Bundle
from kbundle.model.encoding import digest, reading_record
from kbundle.model.errors import RecordError, listing
from kbundle.model.recipe import RecipeBase
from kbundle.model.requests import Request, is_miss_log, parse_miss_log
from kbundle.model.warning import warning
from kbundle.system.files import read_text

_ORIGIN_KEY = "miss_logs"
_DIGITS = 10


@dataclass
class ListedLogs:
    """The files that `miss_logs` names."""

    texts: dict[Path, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """One for each pattern that matches no file."""
    errors: list[RecordError] = field(default_factory=list)
    """One for each file that is missing, unreadable or not a miss log."""


def files_under(path: Path) -> list[Path]:
    """Return the files in a folder at any depth, except hidden files, or else the path itself."""
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("[!.]*") if file.is_file())


def read_listed(recipe: RecipeBase) -> ListedLogs:
    logs, paths = ListedLogs(), dict[Path, Path]()
    for entry in recipe.miss_logs:
        if not (found := _matches(entry, recipe.folder)):
            text = (
                f"`miss_logs` has {entry!r}, which matches no file. If production has logged "
                "misses, put the logs there, or correct the entry."
            )
            logs.warnings.append(warning("no-miss-log", text))
        paths |= {path.resolve(): path for path in found}
    for path in paths.values():
        try:
            logs.texts[path] = _read(path)
        except RecordError as error:
            logs.errors.append(error)
    return logs


def origin_inputs(requests: Iterable[Request]) -> dict[str, list[str]]:
    """Return what a bundle's origin says of the logged requests that it was made from."""
    digests = sorted(set(map(_digest, requests)))
    return {_ORIGIN_KEY: digests} if digests else {}


def why_not_shipped(recipe: RecipeBase, logs: ListedLogs, bundle: Bundle) -> str | None:
    """Name the logged requests that the bundle was made without, if there are any."""
    known = set(bundle.origin.inputs.get(_ORIGIN_KEY, ()))
    places = [
        place.removeprefix(f"{recipe.folder}/")
        for path, text in logs.texts.items()
        for place, name, request in parse_miss_log(text, path, lambda: suppress(RecordError))
        if name == recipe.name and _digest(request) not in known
    ]
    if not places:
        return None
    return (
        f"{recipe.output.name} was made without these lines of `miss_logs`, so production may miss "
        f"again: {listing(places, most=4)}. Run `kbundle ship`."
    )


def _matches(entry: str, folder: Path) -> list[Path]:
    """A plain path stands for itself even if it is missing, so that reading it fails."""
    entry = os.path.expanduser(entry)
    is_pattern = glob.escape(entry) != entry and not (folder / entry).exists()
    names = sorted(glob.glob(entry, root_dir=folder, recursive=True)) if is_pattern else [entry]
    return [file for name in names for file in files_under(folder / name)]


def _read(path: Path) -> str:
    fix = "Put the miss log there (it may be empty), or take it out of `miss_logs`."
    with reading_record(path, "miss log", fix):
        text = read_text(path, errors="replace")
    if not is_miss_log(text):
        raise RecordError(
            f"{path} is in `miss_logs`, and is not a miss log.",
            "List only files that KBUNDLE_MISS_LOG wrote, uncompressed.",
        )
    return text


def _digest(request: Request) -> str:
    return digest(request.to_json())[:_DIGITS]
