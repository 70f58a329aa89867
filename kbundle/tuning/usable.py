"""Sorts the results of `tuning.json` by whether the current recipe can use them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kbundle.model.errors import RecordError, listing
from kbundle.model.warning import warning
from kbundle.model.winners import Winner
from kbundle.tuning.records import Result, result_order

Verdict = Winner | Literal["gone", "rebucketed"]


@dataclass
class Tuning:
    winners: dict[str, list[Winner]] = field(default_factory=dict)
    """The winners of the usable results, by kernel."""
    usable: list[Result] = field(default_factory=list)
    rebucketed: list[Result] = field(default_factory=list)
    """Results made under another `tune_by`. Their buckets mean something else, so none is used."""
    gone: list[Result] = field(default_factory=list)
    """Results whose winner is no longer in the recipe."""

    @classmethod
    def of(cls, results: Iterable[Result], judge: Callable[[Result], Verdict]) -> "Tuning":
        tuning = cls()
        for result in sorted(results, key=result_order):
            if isinstance(verdict := judge(result), Winner):
                tuning.winners.setdefault(result.kernel, []).append(verdict)
                tuning.usable.append(result)
            else:
                (tuning.gone if verdict == "gone" else tuning.rebucketed).append(result)
        return tuning

    def remarks(self) -> list[str]:
        """Return a warning for each kind of result that cannot be used."""
        kinds = {
            "have a winner that the recipe no longer has, which stops a replay": self.gone,
            "were made under another `tune_by`, and are not used": self.rebucketed,
        }
        return [
            warning(
                "unusable-results",
                f"Results for {listing(sorted({r.kernel for r in results}))} {what}. "
                "`kbundle tune --clean` drops them.",
            )
            for what, results in kinds.items()
            if results
        ]

    def require_present(self, path: Path) -> None:
        """Raise if the recipe no longer has the winner of some result."""
        if self.gone:
            names = listing(dict.fromkeys(str(result.candidate) for result in self.gone), most=4)
            raise RecordError(
                f"{path} has winners that the recipe no longer has: {names}.\n",
                "Run `kbundle tune` on that GPU to replace them, or `kbundle tune --clean` "
                "anywhere to drop them.",
            )
