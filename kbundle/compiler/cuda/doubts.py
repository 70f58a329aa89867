"""Where a compile may have taken another branch than nvcc would with every header installed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Doubt:
    cause: str
    """A clause for the build's report."""
    fix: str
    headers: tuple[str, ...] = ()
    """If there are any, nvcc would do no better unless it finds one of them."""
    names: tuple[str, ...] = ()
    """The macros that were tested and undefined."""
    stands: bool = True
    """Whether it is still a doubt if nvcc finds none of the headers."""

    @property
    def warning(self) -> str:
        return f"{self.cause}. {self.fix}."
