"""Interprets tuning results under a declared kernel's rules."""

from collections.abc import Iterable, Mapping
from typing import Any

from kbundle.model.recipe import Recipe
from kbundle.model.rules import Rules
from kbundle.model.winners import Winner
from kbundle.tuning.records import Result
from kbundle.tuning.usable import Tuning, Verdict


def judge(rules: Rules | None, result: Result) -> Verdict:
    if rules and result.tune_by != rules.bucket_names:
        return "rebucketed"
    ordinal = rules.ordinal(result.candidate.params) if rules else None
    if rules is None or ordinal is None or not rules.declares(ordinal, result.target):
        return "gone"
    where = result.device, result.target
    return Winner.numbered(rules, ordinal, result.bucket, *where, result.times)


def tuning_of(results: Iterable[Result], kernels: Mapping[str, Rules]) -> Tuning:
    own = (result for result in results if not result.jit)
    return Tuning.of(own, lambda result: judge(kernels.get(result.kernel), result))


def race_terms(recipe: Recipe, toolchain: Mapping[str, str]) -> dict[str, Any]:
    """Return, as JSON, what a race needs to know of the recipe and the build."""
    tolerances = {name: vars(k.tolerance) for name, k in recipe.kernels.items() if k.tolerance}
    compiler = ", ".join(f"{tool} {version}" for tool, version in sorted(toolchain.items()))
    return {"tolerances": tolerances, "compiler": compiler}
