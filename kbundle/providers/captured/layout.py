"""Lays compiled candidates out for a bundle."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from kbundle.bundle.format import Capture, Origin
from kbundle.bundle.writer import Contents
from kbundle.hooks.table import JITS
from kbundle.model.builds import Build, distinct, labels
from kbundle.model.captured import shortage
from kbundle.model.catalog import Exemptions, Family
from kbundle.model.code import Module, Variant
from kbundle.model.devices import Profile
from kbundle.model.encoding import digest
from kbundle.model.errors import listing
from kbundle.model.rules import Rules
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target, fitting
from kbundle.model.warning import warning
from kbundle.model.winners import Winner
from kbundle.providers.captured.jobs import Compiled, backend_of, compile_for
from kbundle.providers.captured.needs import Needs
from kbundle.providers.provider import Task
from kbundle.recording.journal import Entries, of_kind


def compile_needs(needs: Needs, task: Task) -> list[Compiled]:
    """Each once, or if it asks about the device, once for each set of answers."""
    results = _compile(needs, task, ())
    if needs.add_unaligned({done.call for done in results.values() if done.outcome.rejected}):
        results |= _compile(needs, task, {done.call for done in results.values()})
    # Modules that resemble each other end up next to each other.
    order = sorted(results, key=lambda s: (str(s.candidate), s.key))
    order.sort(key=lambda s: (s.kernel, s.target, s.definitions.digest))
    return [results[item] for item in order]


def _compile(
    needs: Needs, task: Task, less: Container[Specialization]
) -> dict[Specialization, Compiled]:
    capabilities = {target.sm for target in task.targets}
    wanted = (item for item in needs.kept if item.target.sm in capabilities or not capabilities)
    calls = [(item, on) for item in wanted if item not in less for on in needs.kept[item].devices]
    return {done.wanted: done for done in compile_for(calls, task.workers, task.progress)}


def lay_out(
    name: str, needs: Needs, results: Sequence[Compiled], replayed: frozenset[Profile] = frozenset()
) -> Contents:
    """Candidates with the same cubin share one module."""
    numbers: dict[Module, int] = {}
    variants, kinds, toolchain = [], [], dict[str, str]()
    unusable: defaultdict[str, set[str]] = defaultdict(set)
    built: Counter[str] = Counter()
    for result in results:
        wanted, module, need = result.wanted, result.outcome.module, needs.kept[result.call]
        toolchain.update(result.outcome.toolchain)
        variant = result.variant(built[wanted.kernel])
        built[wanted.kernel] += variant is not None
        too_large = variant and all(shortage(variant, device) for device in need.devices)
        if not (variant and module) or (too_large and need.optional):
            unusable[wanted.kernel].add(result.call.code_key)
            continue
        if module not in numbers:
            numbers[module] = len(numbers)
            kinds.append(f"{wanted.kernel} {wanted.target}")
        reasons = tuple(sorted(need.reasons))
        variants.append(replace(variant, module=numbers[module], kept_by=reasons))
    winners: defaultdict[str, list[Winner]] = defaultdict(list)
    for _, winner in sorted(needs.winners.items()):
        winners[winner.key.kernel].append(winner)
    decisions = [w for own in winners.values() for w in own if w.timings is not None]
    # A decision has no code, and an autotuner may have another name than its kernel.
    built.update(dict.fromkeys(winners, 0))
    families = [
        Family(
            Rules(kernel, ()),
            tuple(winners[kernel]),
            exemptions=Exemptions(frozenset(unusable[kernel])),
            built=count,
            captured=True,
        )
        for kernel, count in built.items()
    ]
    targets = frozenset(variant.target for variant in variants)
    if replayed and any(build.files for build in needs.builds):
        targets |= {Target.native(d.sm) for d in replayed if not fitting(targets, d.sm)}
    decided = digest([winner.to_json() for winner in decisions])[:16] if decisions else ""
    capture = Capture(
        **vars(needs.settings),
        targets=targets,
        devices=replayed,
        aliases=_aliases(variants),
        decided=decided,
        never_launched=needs.never_launched
        - {result.wanted.definitions.digest for result in results},
        uncaptured=needs.uncaptured,
        releases={jit: tuple(sorted(own)) for jit, own in needs.releases.items()},
    )
    return Contents(name, False, Origin(toolchain), families, variants, [*numbers], kinds, capture)


def builds_of(needs: Needs, results: Sequence[Compiled]) -> tuple[Build, ...]:
    """The host code that the workloads' JITs made, and a build for each kernel's definitions."""
    compiled = {(r.wanted.kernel, r.wanted.definitions.digest): r for r in results if r.variant()}
    kernels = []
    for (kernel, key), result in compiled.items():
        jit, definitions = result.wanted.jit, result.wanted.definitions
        inputs = labels(backend_of(jit).inputs(definitions))
        artifacts = result.outcome.artifacts if needs.settings.host_code else ()
        kernels.append(Build(jit, kernel, key, inputs, artifacts=artifacts))
    # Answers such as `nvcc --version` ship only beside something that was built.
    own = (build for build in needs.builds if build.tool != "nvcc" or "nvcc" in needs.releases)
    return *distinct(own), *kernels


def with_launches(builds: Iterable[Build], entries: Entries) -> list[Build]:
    """Each that ships whole is told which of its kernels a dry run has launched."""
    symbols = defaultdict(set)
    for item in of_kind("launched", entries):
        symbols[item["sha256"]].add(item["symbol"])
    return [
        replace(build, launched=frozenset().union(*(symbols[a.sha256] for a in build.artifacts)))
        if build.kernels and build.tool == "nvcc"
        else build
        for build in builds
    ]


def _aliases(variants: list[Variant]) -> dict[str, tuple[tuple[str, ...], ...]]:
    made = {s.definitions.digest: s for variant in variants if (s := variant.specialization)}
    found: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
    for hint, modules in filter(
        None, (backend_of(s.jit).anonymous(s.definitions) for s in made.values())
    ):
        found[hint].add(tuple(modules))
    return {hint: tuple(sorted(modules)) for hint, modules in found.items()}


def notes_on(needs: Needs, results: Sequence[Compiled]) -> Iterator[str]:
    rejected = Counter((r.wanted.jit, r.wanted.kernel) for r in results if r.outcome.rejected)
    for (jit, kernel), count in rejected.items():
        title = JITS[jit].title
        text = f"{title} rejects {count} of the candidates of {kernel}, so they are not shipped."
        yield warning("candidate-rejected", text)
    unshipped = defaultdict(set)
    for build in distinct(build for build in needs.builds if build.device):
        unshipped[build.cause].add(build.name)
    for cause, names in unshipped.items():
        if cause:
            text = f"Production will trace {listing(sorted(names), most=4)}, since {cause}."
            yield warning("graph-not-shipped", text)
    yield from needs.warnings_of_constants()
