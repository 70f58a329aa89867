"""Lists a recipe's candidates, and the translation unit and entry that each one comes from."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from kbundle.compiler.jobs import Unit
from kbundle.model.candidates import Candidate, Value
from kbundle.model.code import Function
from kbundle.model.errors import RecipeError
from kbundle.model.recipe import KernelSpec, Recipe
from kbundle.model.targets import Target

MAX_CANDIDATES = 250_000
"""The most candidates that a recipe may have, over all of its kernels and targets."""
Place = Callable[[KernelSpec, Mapping[str, Value], Target], tuple[Unit, str] | None]


@dataclass(frozen=True, slots=True)
class PlannedCandidate:
    candidate: Candidate
    ordinal: int
    unit: Unit
    entry: str


class BuildPlan:
    """Lists every candidate to compile, in declared order. `targets` limits it to those targets."""

    def __init__(
        self, recipe: Recipe, targets: Collection[Target] | None = None, place: Place = Unit.of
    ) -> None:
        chosen: list[tuple[KernelSpec, Target, int]] = []
        for name, spec in recipe.kernels.items():
            before, rules = len(chosen), spec.rules
            wanted = [target for target in rules.targets if targets is None or target in targets]
            for target in wanted:
                for combination in range(rules.params.size):
                    chosen += [(spec, target, o) for o in rules.declared(combination, target)]
                    if len(chosen) > MAX_CANDIDATES:
                        raise RecipeError(
                            f"{recipe.path}: kernels.{name} takes the recipe past the limit of "
                            f"{MAX_CANDIDATES:,} candidates.",
                            "Narrow it with `where` or `sample`.",
                        )
            if len(chosen) == before and wanted == list(rules.targets) and wanted:
                raise RecipeError(
                    f"{recipe.path}: kernels.{name}.where: no candidate meets these conditions.",
                    "Loosen them, or add values.",
                )
        units: dict[Unit, Unit] = {}
        self.candidates = []
        for spec, target, ordinal in chosen:
            candidate = spec.rules.candidate(ordinal)
            if found := place(spec, candidate.params, target):
                unit = units.setdefault(found[0], found[0])
                self.candidates.append(PlannedCandidate(candidate, ordinal, unit, found[1]))

    def entries(self) -> dict[Unit, list[str]]:
        grouped: dict[Unit, dict[str, None]] = {}
        for planned in self.candidates:
            grouped.setdefault(planned.unit, {})[planned.entry] = None
        return {unit: list(entries) for unit, entries in grouped.items()}


def with_table_types(recipe: Recipe, candidate: Candidate, function: Function) -> Function:
    """Give a compiled function its table's types, and check it against the table's `args`."""
    spec = recipe.kernels[candidate.kernel]
    table, args = f"{recipe.path}: kernels.{spec.table}", spec.rules.args
    try:
        function = spec.language.typed(spec.program, candidate.params, function)
    except RecipeError as error:
        raise RecipeError(f"{table}.signature: for {candidate}, {error.cause}", error.fix) from None
    types = [parameter.type for parameter in function.parameters if parameter.takes_argument]
    subject = "the kernel" if spec.table == candidate.kernel else candidate.kernel
    if args and len(args) != len(types):
        raise RecipeError(
            f"{table}.args: {len(args)} names are listed, but {subject} takes {len(types)} "
            f"arguments ({', '.join(types)}).",
            "List a name for each argument, in order.",
        )
    return function
