"""The releases of other packages that kbundle is tested with."""

import re
from typing import NamedTuple


class Releases(NamedTuple):
    package: str
    oldest: str
    newest: str

    def is_too_old(self, version: str) -> bool:
        return _release(version) < _release(self.oldest)

    def is_newer(self, version: str) -> bool:
        return _release(version) > _release(self.newest)

    def __str__(self) -> str:
        return f"{self.package} {self.oldest} to {self.newest}"


TORCH = Releases("torch", "2.11", "2.16")
TRITON = Releases("Triton", "3.6", "3.9")


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
