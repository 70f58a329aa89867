"""Describes a kernel that a replay could not capture, so that production compiles it itself."""

import re
from dataclasses import dataclass
from typing import Self

from kbundle.model.records import Record

_ABSOLUTE_PATH = re.compile(r"""(?:(?<![\w./>)*-])|(?<=\s-[A-Za-z]))/[^\s'"`,;:()]*[\w/]""")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True, order=True)
class Uncaptured(Record):
    kernel: str
    cause: str

    def portable(self) -> Self:
        """Return a copy that is the same on every run and machine, for a trace or a bundle.

        The cause loses its absolute paths, its object addresses, and every line after the first.
        """
        first_line = _ADDRESS.sub("", self.cause.strip().partition("\n")[0])
        return type(self)(self.kernel, _ABSOLUTE_PATH.sub("<path>", first_line))
