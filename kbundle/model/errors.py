"""Every error that kbundle raises. A message names the place, the cause and the fix."""

import bisect
import difflib
from collections.abc import Iterable

_LONGEST_ITEM, _LONGEST_LIST, _LONGEST_LINE = 160, 500, 1000
_MOST_COMPARED = 200


class Error(Exception):
    """The base of every kbundle error. Its message is its `cause`, followed by its `fix`."""

    def __init__(self, cause: object = "", fix: str = "") -> None:
        """If `cause` ends with a newline, the fix goes on a line of its own."""
        text = str(cause)
        self._whole = text + fix if text.endswith("\n") or not fix else f"{text} {fix}"
        super().__init__(short_lines(self._whole))
        self.cause, self.fix = text.rstrip("\n"), fix


class UsageError(Error):
    """A command or function was asked for something that makes no sense."""


class RecipeError(UsageError):
    """The recipe is malformed or contradicts itself."""


class SpellingError(Error, ValueError):
    """Text does not spell a target, a device or a size. The caller adds the place."""


class CompileError(Error):
    """There is no compiler, it crashed, or it rejected a candidate that is needed."""


class WorkloadError(Error):
    """A workload failed, ran out of time or launched nothing."""


class StaleError(Error):
    """An earlier stage's output is missing, or older than its inputs."""


class RecordError(Error):
    """A trace, miss log or tuning file is unreadable or does not fit the recipe."""


class TuningError(Error):
    """A race could not be run or finished."""


class BundleError(Error):
    """A bundle cannot be used."""


class NotABundleError(BundleError):
    """The file is not a bundle."""


class BundleDamagedError(BundleError):
    """The bundle is truncated, altered, or not the one that was pinned."""


class BundleVersionError(BundleError):
    """The bundle has a newer format than this release reads."""


class KernelMissingError(Error, LookupError):
    """No candidate in the library can serve a call."""


class NoTargetError(KernelMissingError):
    """None of a kernel's targets runs on the device."""


class ArgumentError(Error, TypeError, ValueError):
    """A call's arguments do not fit the kernel."""


class DryRunError(Error):
    """A dry run was asked for something that needs a real device."""


class DriverError(Error):
    """The CUDA driver reported a failure."""


class NoDriverError(DriverError):
    """There is no CUDA driver, or no GPU behind it."""


class DriverTooOldError(DriverError):
    """The CUDA driver is older than the code that it was asked to load."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the fix for an unknown name: the nearest known name, or else all the choices."""
    names = sorted(known)
    folded = {name.lower(): name for name in names}
    if close := difflib.get_close_matches(word.lower(), _nearby(word.lower(), [*folded]), n=1):
        return f"Did you mean {shortened(folded[close[0]])!r}?"
    return f"Choose from {listing(names)}." if names else "There are none."


def _nearby(word: str, names: list[str]) -> list[str]:
    """Return the names that start or end most like `word`, since a typo leaves one end intact.

    Comparing `word` with all of a large library's names would take minutes.
    """
    if len(names) <= _MOST_COMPARED:
        return names
    near = []
    for step in (1, -1):
        spelled = sorted(name[::step] for name in names)
        start = max(bisect.bisect(spelled, word[::step]) - _MOST_COMPARED // 4, 0)
        near += [name[::step] for name in spelled[start : start + _MOST_COMPARED // 2]]
    return near


def listing(items: Iterable[str], most: int = 12) -> str:
    """Join items with commas, and keep the result short however many or long they are."""
    items = list(items)
    shown = list(map(shortened, items[:most]))
    while len(text := ", ".join(shown)) > _LONGEST_LIST:
        shown.pop()
    return text + (f" and {len(items) - len(shown)} more" if len(items) > len(shown) else "")


def short_lines(text: str) -> str:
    """Cut the middle out of each line that is too long to read. The place and the fix stay."""
    half = (_LONGEST_LINE - 5) // 2
    lines = text.split("\n")
    return "\n".join(s if len(s) <= _LONGEST_LINE else f"{s[:half]} ... {s[-half:]}" for s in lines)


def in_full(error: object) -> str:
    """Return an error's message with no line cut, for JSON."""
    return error._whole if isinstance(error, Error) else str(error)


def shortened(name: str) -> str:
    """Cut the middle out of a long path or symbol. The end says most, so more of it is kept."""
    if len(name) <= _LONGEST_ITEM:
        return name
    head = _LONGEST_ITEM // 4
    return f"{name[:head]}...{name[head + 3 - _LONGEST_ITEM :]}"
