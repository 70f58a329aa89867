"""Finds a bundle's kernels, graphs and builds by part of a name."""

from collections.abc import Collection
from pathlib import Path

from kbundle.model.errors import UsageError, suggestion

_MOST_LISTED = 20


def all_matches(path: Path, part: str, names: Collection[str]) -> list[str]:
    """Return the names that contain `part` in any letter case. Having none is an error."""
    if found := sorted(name for name in names if part.casefold() in name.casefold()):
        return found
    raise UsageError(
        f"{path} has no kernel, graph or build with {part!r} in its name.", suggestion(part, names)
    )


def one_match(path: Path, part: str, names: Collection[str]) -> str:
    """Return the one name that `part` stands for, or raise an error that lists the matches.

    A whole name wins over the others that contain it. So does a name without its module: `fill`
    stands for `main.fill`, even beside `main.fill_rows`.
    """
    if part in names:
        return part
    found = all_matches(path, part, names)
    for best in ([name for name in found if name.endswith(f".{part}")], found):
        if len(best) == 1:
            return best[0]
    lines = [f"  {name}\n" for name in found[:_MOST_LISTED]]
    if more := len(found) - len(lines):
        lines.append(f"  ... and {more:,} more\n")
    raise UsageError(
        f"{path} has {len(found):,} names that contain {part!r}:\n{''.join(lines)}",
        "Give more of the name, or see all of them with `kbundle inspect BUNDLE NAME`.",
    )
