"""What a library needs of its source of kernels. A bundle is one; a compiler on demand, another."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from kbundle.model.candidates import Bucket
from kbundle.model.code import Module, Variable, Variant
from kbundle.model.rules import Rules
from kbundle.model.targets import Target
from kbundle.model.winners import Winner


@dataclass(frozen=True)
class Family:
    """One kernel's rules, with what tuning and replay learnt of it."""

    rules: Rules
    winners: tuple[Winner, ...] = ()
    recorded: frozenset[tuple[int, Bucket]] | None = None
    """The `params` combinations and buckets that the traces hold. None if nothing was pruned."""
    excused: frozenset[str] = frozenset()
    """What the replay itself did without, so that `check` does not blame it on pruning."""
    built: int = 0
    """How many candidates the build compiled, over all targets."""


class Catalog(Protocol):
    @property
    def name(self) -> str:
        """The recipe's name."""

    @property
    def label(self) -> str:
        """What errors call it."""

    @property
    def compiles(self) -> int:
        """How many candidates it has compiled in this process."""

    def kernels(self) -> list[str]: ...

    def family(self, kernel: str) -> Family | None: ...

    def ordinals(self, kernel: str, target: Target, span: range) -> Iterable[int]:
        """The candidates in `span` that `variant` may have, in order. Costs no compilation."""

    def variant(self, kernel: str, target: Target, ordinal: int) -> Variant | None: ...

    def prefetch(self, kernel: str, target: Target, ordinals: list[int]) -> None:
        """A hint that `variant` is about to be asked for all of these."""

    def refusal(self, kernel: str, target: Target, ordinal: int) -> str | None:
        """Why there is no such variant, if there is more to say than that it was not shipped."""

    def module(self, number: int) -> Module: ...

    def variables(self, name: str) -> list[Variable] | None:
        """Each declaration of a variable of that name. None if only loading a module can tell."""
