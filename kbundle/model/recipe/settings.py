"""A TOML value that knows its place in the recipe, so that every error can name it."""

import math
import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, TypeVar

from kbundle.model.candidates import Value
from kbundle.model.errors import RecipeError, SpellingError, suggestion

_T = TypeVar("_T")


@dataclass(frozen=True)
class Setting:
    """One key of a recipe. Its `value` is None if the key is absent, since TOML has no null."""

    value: Any
    file: str
    key: str = ""

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, name: str) -> "Setting":
        value = self._expect("a table", dict).get(name) if self else None
        return Setting(value, self.file, f"{self.key}.{name}" if self.key else name)

    @property
    def place(self) -> str:
        return f"{self.file}: {self.key}" if self.key else self.file

    def error(self, cause: str, fix: str = "") -> RecipeError:
        return RecipeError(f"{self.place}: {cause}", fix)

    def table(self, known: Collection[str] | None = None) -> dict[str, "Setting"]:
        entries = {name: self[name] for name in (self._expect("a table", dict) if self else ())}
        for name, entry in entries.items():
            if known is not None and name not in known:
                raise entry.error("unknown key.", suggestion(name, known))
        return entries

    def items(self) -> list["Setting"]:
        """Return the elements of a list. A single value counts as a list of one."""
        if not isinstance(self.value, list):
            return [self] if self else []
        return [Setting(item, self.file, f"{self.key}[{i}]") for i, item in enumerate(self.value)]

    def text(self) -> str:
        text: str = self._expect("a string", str)
        if "\0" in text:
            raise self.error("the text holds a NUL character.", "Remove it.")
        return text

    def line(self) -> str:
        text = self.text()
        if not text.isprintable():
            raise self.error(
                f"{text!r} holds a control character.",
                "If it is a backslash that TOML read as an escape, use 'single quotes' or "
                "forward slashes.",
            )
        return text

    def path(self) -> str:
        if not self.line().strip():
            raise self.error("the path is empty.", "Name a file or folder.")
        return tidy_path(self.line())

    def identifier(self, name: str | None = None) -> str:
        name = self.text() if name is None else name
        if not (name.isidentifier() and name.isascii()):
            raise self.error(
                f"{name!r} is not a valid name.", "Use letters, digits and underscores."
            )
        return name

    def flag(self) -> bool:
        return bool(self and self._expect("true or false", bool))

    def count(self) -> int:
        count: int = self._expect("a whole number", int)
        if count < 1:
            raise self.error(f"expected 1 or more, found {count}.", "Give a positive number.")
        return count

    def number(self) -> float:
        number = float(self._expect("a number", int, float))
        if not 0 <= number < math.inf:
            raise self.error(
                f"expected a finite number that is not negative, found {number}.",
                "Give 0 or a positive number.",
            )
        return number

    def scalar(self) -> Value:
        """Return a value that is safe to put on one line of generated code."""
        value: Value = self._expect("a number, a string, true or false", bool, int, float, str)
        if isinstance(value, float) and not math.isfinite(value):
            raise self.error(f"{value} has no C++ literal.", 'Write a string such as "INFINITY".')
        if isinstance(value, str) and self.line().rstrip().endswith("\\"):
            raise self.error(f"{value!r} ends in a backslash.", "Remove it.")
        return value

    def choice(self, options: Collection[str]) -> str:
        if (word := self.text().lower()) not in options:
            raise self.error(f"unknown value {self.value!r}.", suggestion(word, options))
        return word

    def convert(self, parse: Callable[[Any], _T]) -> _T:
        try:
            return parse(self.value)
        except SpellingError as error:
            raise self.error(error.cause, error.fix) from None

    def shell_words(self) -> list[str]:
        try:
            return shlex.split(self.value)
        except ValueError as error:
            raise self.error(f"{error}.", "Quote it as a shell would, or write a list.") from None

    def _expect(self, what: str, *kinds: type) -> Any:
        if not self:
            raise self.error("this key is required.", f"Set it to {what}.")
        if type(self.value) not in kinds:
            raise self.error(f"expected {what}, found {self.value!r:.60}.", f"Change it to {what}.")
        return self.value


def tidy_path(text: str) -> str:
    """Normalise a path's slashes and dots. `..` stays, since it may follow a symbolic link."""
    return re.sub("^//", "/", str(PurePosixPath(text.replace("\\", "/"))))
