"""The interface through which a library gets kernels, from a bundle or from a compiler."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from kbundle.model.candidates import Bucket, Candidate
from kbundle.model.code import Module, Variable, Variant
from kbundle.model.devices import Profile
from kbundle.model.encoding import typed
from kbundle.model.rules import Rules
from kbundle.model.targets import Target
from kbundle.model.winner_index import WinnerIndex
from kbundle.model.winners import Winner, applicable


def candidate_key(candidate: Candidate, target: Target) -> str:
    """Return the name that files give to a candidate for one target."""
    return f"{candidate.hash}@{target}"


@dataclass(frozen=True)
class Exemptions:
    """What already failed during replay, so that `check` does not blame it on pruning."""

    unusable_candidates: frozenset[str] = frozenset()
    """Preferred candidates that could not be compiled or launched, by `candidate_key` or, if
    they are captured, by `code_key`."""
    known_misses: frozenset[str] = frozenset()
    """Digests of the requests that no candidate could serve."""

    def __or__(self, other: "Exemptions") -> "Exemptions":
        return Exemptions(
            self.unusable_candidates | other.unusable_candidates,
            self.known_misses | other.known_misses,
        )

    def to_json(self) -> list[str]:
        return sorted(self.unusable_candidates | self.known_misses)

    @classmethod
    def from_json(cls, data: Any) -> "Exemptions":
        items = frozenset(typed(item, str) for item in data)
        candidates = frozenset(item for item in items if "@" in item)
        return cls(candidates, items - candidates)


@dataclass(frozen=True)
class Family:
    """One kernel's rules, with what tuning and replay learnt of it."""

    rules: Rules
    winners: tuple[Winner, ...] = ()
    recorded: frozenset[tuple[int, Bucket]] | None = None
    """The `params` combinations and buckets that the traces hold. None if nothing was pruned."""
    exemptions: Exemptions = field(default_factory=Exemptions)
    built: int = 0
    """How many candidates the build compiled, over all targets."""
    captured: bool = False
    """Whether a JIT chooses among the candidates. The rules then have only a name."""
    _indexes: dict[tuple[range, Profile, Target], WinnerIndex] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    def winner_index(self, span: range, device: Profile, target: Target) -> WinnerIndex:
        """The winners of one `params` combination that `device` follows."""
        if (index := self._indexes.get(key := (span, device, target))) is None:
            index = self._indexes[key] = WinnerIndex(applicable(self.winners, *key))
        return index


class Catalog(Protocol):
    @property
    def name(self) -> str:
        """The recipe's name."""

    @property
    def label(self) -> str:
        """What errors call the catalog."""

    @property
    def compiles(self) -> int:
        """How many candidates it has compiled in this process."""

    def kernels(self) -> list[str]: ...

    def family(self, kernel: str) -> Family | None: ...

    def ordinals(self, kernel: str, target: Target, span: range) -> Iterable[int]:
        """Return in order the ordinals in `span` that may have a variant. Nothing is compiled."""

    def variant(self, kernel: str, target: Target, ordinal: int) -> Variant | None: ...

    def prefetch(self, kernel: str, target: Target, ordinals: list[int]) -> None:
        """A hint that `variant` is about to be asked for all of these."""

    def refusal(self, kernel: str, target: Target, ordinal: int) -> str | None:
        """Say why there is no such variant, or return None if it was simply not shipped."""

    def module(self, number: int) -> Module: ...

    def variables(self, name: str) -> list[Variable] | None:
        """Return each declaration of a variable, or None if only loading a module can tell."""
