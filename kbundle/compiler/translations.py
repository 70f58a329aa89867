"""Decides which units are translated to PTX once, for listing, building and pruning to share.

The decision depends only on the recipe and never on the cache, since a translated unit's cubins
differ in their unused symbols from those of a direct compile.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from kbundle.compiler.jobs import Job, Outcome, Unit
from kbundle.compiler.languages import BACKENDS
from kbundle.compiler.runner import Runner
from kbundle.model.recipe import ParsedRecipe, Program

MANY = 8
"""The fewest kernels for which translating a file saves more than it costs."""


class Translations:
    def __init__(self, recipe: ParsedRecipe, runner: Runner) -> None:
        self._runner = runner
        self._made: dict[Unit, Outcome] = {}
        kernels = Counter[Program]()
        for spec in recipe.self_contained.values():
            if "<" not in spec.program.entry:
                kernels[replace(spec.program, entry="")] += spec.rules.space.size
        for table in recipe.source_dependent.values():
            if table.program.is_pattern:
                kernels[replace(table.program, entry="")] += MANY
        self._programs = {program for program, count in kernels.items() if count >= MANY}

    def prepare(self, units: Iterable[Unit]) -> None:
        wanted = [
            u for u in dict.fromkeys(units) if u not in self._made and self._should_translate(u)
        ]
        jobs = [Job(unit, (), translate=True) for unit in wanted]
        for unit, result in zip(wanted, self._runner.results("Reading", jobs), strict=True):
            self._made[unit] = result.outcome

    def attach(self, job: Job) -> Job:
        """Return the job with its unit's translation, if one was prepared and covers the job."""
        made = self._made.get(job.unit)
        if made and made.translation and (job.describe or made.translation.covers(job.entries)):
            return replace(job, translated=made)
        return job

    def _should_translate(self, unit: Unit) -> bool:
        # A macro sweep gains more from its precompiled header.
        wanted = unit.program in self._programs and not unit.constants
        return wanted and BACKENDS[unit.program.language].translates(unit.program)
