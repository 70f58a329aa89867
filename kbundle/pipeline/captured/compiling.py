"""Compiles what is demanded, and lays it out for a bundle."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from kbundle.compiler.builder import EntryResult
from kbundle.compiler.captured import CapturedJob, compile_captured
from kbundle.compiler.pool import Workers
from kbundle.model.captured import Capture, CapturedKernel, CapturedVariant, code_key, shortage
from kbundle.model.code import Module, Variant
from kbundle.model.errors import listing
from kbundle.pipeline.captured.demand import Demand, Wanted
from kbundle.system.progress import Progress


@dataclass
class Compiled:
    capture: Capture
    modules: list[Module]
    kinds: list[str]
    """Of each module, as the writer takes them."""
    results: dict[Wanted, EntryResult]
    toolchain: dict[str, str]
    notes: list[str]


def compile_demand(demand: Demand, workers: Workers, progress: Progress | None) -> Compiled:
    """Modules are numbered from 0. Candidates with the same cubin share one."""
    order = sorted(demand.needs, key=_order)
    jobs = [CapturedJob(demand.sources[w.source], w.specialization, w.target) for w in order]
    results = dict(zip(order, compile_captured(jobs, workers, progress), strict=True))
    numbers: dict[Module, int] = {}
    variants, kinds, toolchain = [], [], dict[str, str]()
    unusable: defaultdict[str, set[str]] = defaultdict(set)
    built: Counter[str] = Counter()
    for wanted, result in results.items():
        (specialization, source, target), outcome = wanted, result.outcome
        need, name = demand.needs[wanted], specialization.kernel
        toolchain.update(outcome.toolchain)
        function = next(iter(outcome.functions.values()), None)
        built[name] += function is not None
        too_large = function and all(shortage(function, outcome.metadata, d) for d in need.devices)
        if not (function and outcome.module) or (too_large and need.optional):
            unusable[name].add(code_key(specialization, source, target))
            continue
        if outcome.module not in numbers:
            numbers[outcome.module] = len(numbers)
            kinds.append(f"{name} {target}")
        number, reasons = numbers[outcome.module], tuple(sorted(need.reasons))
        variant = Variant(
            specialization.candidate, built[name] - 1, target, function, number, reasons
        )
        variants.append(CapturedVariant(variant, specialization, source, outcome.metadata))
    decisions = [decision for _, decision in sorted(demand.decisions.items())]
    kernels = [
        CapturedKernel(
            name, count, [d for d in decisions if d.key.kernel == name], frozenset(unusable[name])
        )
        for name, count in built.items()
    ]
    return Compiled(
        Capture(demand.settings, kernels, variants),
        list(numbers),
        kinds,
        results,
        toolchain,
        list(_notes(demand, results)),
    )


def _notes(demand: Demand, results: dict[Wanted, EntryResult]) -> Iterator[str]:
    rejected = Counter(
        w.specialization.kernel for w, done in results.items() if done.outcome.rejected
    )
    for kernel, count in rejected.items():
        yield f"Triton rejects {count} of the candidates of {kernel}, so they are not shipped."
    for kernel, name, values in demand.varying_constants():
        yield (
            f"The constant {name} of {kernel} took {len(values)} values "
            f"({listing(values, most=6)}). Any other will be a miss."
        )


def _order(wanted: Wanted) -> tuple[object, ...]:
    """Modules that resemble each other end up next to each other."""
    specialization, source, target = wanted
    return specialization.kernel, target, source, str(specialization.candidate), specialization.key
