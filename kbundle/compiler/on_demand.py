"""The catalog behind `kbundle.jit`: it compiles a candidate when a call first wants it."""

import os
import weakref
from collections.abc import Iterator, Mapping

from kbundle.compiler.builder import Builder, EntryResult
from kbundle.compiler.jobs import Unit
from kbundle.compiler.languages import BACKENDS
from kbundle.compiler.planning import BuildPlan, with_table_types
from kbundle.compiler.pool import Pool
from kbundle.model.catalog import Family
from kbundle.model.code import Module, Variant
from kbundle.model.recipe import ParsedRecipe
from kbundle.model.targets import Target
from kbundle.model.winners import Winner
from kbundle.system.locks import Lock


class OnDemand:
    def __init__(self, parsed: ParsedRecipe) -> None:
        self.name, self.label = parsed.name, str(parsed.path)
        self.compiles = 0
        self.winners: Mapping[str, tuple[Winner, ...]] = {}
        self._families: dict[str, Family] = {}
        self._lock = Lock()
        self._builders: dict[int, Builder] = {}
        self._compiled: dict[tuple[Unit, str], EntryResult] = {}
        self._numbers: dict[tuple[Unit, Module], int] = {}
        self._modules: list[Module] = []
        self._variants: dict[tuple[str, Target, int], Variant | str] = {}
        self._parsed = parsed
        described = self._builder().describe_sources()
        self.recipe = parsed.complete(described.info)

    def toolchain(self) -> dict[str, str]:
        programs = (p for p in self.recipe.programs.values() if p.language in BACKENDS)
        return {k: v for p in programs for k, v in BACKENDS[p.language].toolchain(p).items()}

    def kernels(self) -> list[str]:
        return sorted(self.recipe.kernels)

    def family(self, kernel: str) -> Family | None:
        if kernel not in self._families and (spec := self.recipe.kernels.get(kernel)):
            self._families[kernel] = Family(spec.rules, self.winners.get(kernel, ()))
        return self._families.get(kernel)

    def ordinals(self, kernel: str, target: Target, span: range) -> Iterator[int]:
        rules = self.recipe.kernels[kernel].rules
        for first in span[:: rules.tune.size]:
            yield from rules.declared(rules.combination(first), target)

    def variant(self, kernel: str, target: Target, ordinal: int) -> Variant | None:
        if (kernel, target, ordinal) not in self._variants:
            self.prefetch(kernel, target, [ordinal])
        found = self._variants.get((kernel, target, ordinal))
        return found if isinstance(found, Variant) else None

    def prefetch(self, kernel: str, target: Target, ordinals: list[int]) -> None:
        spec = self.recipe.kernels[kernel]
        with self._lock:
            places = {
                ordinal: place
                for ordinal in ordinals
                if spec.rules.declares(ordinal, target)
                if (place := self._builder().place(spec, spec.rules.space.values(ordinal), target))
            }
            self._compile([place for place in places.values() if place not in self._compiled])
            for ordinal, (unit, entry) in places.items():
                outcome = self._compiled[unit, entry].outcome
                if outcome.module is None or entry in outcome.rejected:
                    refusal = f"the compiler rejected it:\n{outcome.rejected[entry]}"
                    self._variants[kernel, target, ordinal] = refusal
                    continue
                candidate = spec.rules.candidate(ordinal)
                function = with_table_types(self.recipe, candidate, outcome.functions[entry])
                # Compare by content: the cache gives each candidate its own copy of the module.
                number = self._numbers.setdefault((unit, outcome.module), len(self._modules))
                if number == len(self._modules):
                    self._modules.append(outcome.module)
                variant = Variant(candidate, ordinal, target, function, number)
                self._variants.setdefault((kernel, target, ordinal), variant)

    def refusal(self, kernel: str, target: Target, ordinal: int) -> str | None:
        found = self._variants.get((kernel, target, ordinal))
        return found if isinstance(found, str) else None

    def module(self, number: int) -> Module:
        return self._modules[number]

    def variables(self, name: str) -> None:
        return None

    def _compile(self, places: list[tuple[Unit, str]]) -> None:
        wanted: dict[Unit, list[str]] = {}
        for unit, entry in dict.fromkeys(places):
            wanted.setdefault(unit, []).append(entry)
        results = self._builder().compile(wanted)
        fresh = _newly_compiled(results)
        # A kernel that is compiled later may write a variable that this one reads.
        shared = [unit for unit, done in results.items() if any(map(_has_state, done.values()))]
        if shared:
            targets = {unit.target for unit in shared}
            everything = BuildPlan(self.recipe, targets, self._builder().place).entries()
            results |= self._builder().compile({unit: everything[unit] for unit in shared})
        self.compiles += len(fresh | _newly_compiled(results))
        for unit, done in results.items():
            for entry, found in done.items():
                self._compiled.setdefault((unit, entry), found)

    def _builder(self) -> Builder:
        # A forked child must not speak to its parent's workers.
        if (pid := os.getpid()) not in self._builders:
            pool = Pool()
            weakref.finalize(self, pool.close)
            self._builders[pid] = Builder(self._parsed, pool)
        return self._builders[pid]


def _newly_compiled(results: Mapping[Unit, Mapping[str, EntryResult]]) -> set[tuple[Unit, str]]:
    return {(unit, e) for unit, done in results.items() for e in done if not done[e].cached}


def _has_state(found: EntryResult) -> bool:
    module = found.outcome.module
    return bool(module and any(not variable.constant for variable in module.variables))
