"""Describes an `#if` that may have gone another way than under nvcc with every header installed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BranchRisk:
    cause: str
    """What happened, as a clause for the build's report."""
    fix: str
    headers: tuple[str, ...] = ()
    """The missing headers. If any are listed, nvcc does better only if it finds one of them."""
    names: tuple[str, ...] = ()
    """The macros that were tested and undefined."""
    always_reported: bool = True
    """Whether to report the risk even if nvcc finds none of the headers either."""

    @property
    def text(self) -> str:
        return f"{self.cause}. {self.fix}."
