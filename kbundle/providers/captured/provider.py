"""Captured kernels in the stages. Their candidates are known only from the workloads' traces."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from kbundle.bundle.reader import Bundle
from kbundle.bundle.writer import Contents
from kbundle.hooks.table import JITS
from kbundle.model.builds import distinct
from kbundle.model.captured import CaptureSettings
from kbundle.model.code import Variant
from kbundle.model.devices import Profile
from kbundle.model.encoding import compact, digest
from kbundle.model.errors import Error, RecordError, StaleError, WorkloadError, listing
from kbundle.model.recipe import ParsedRecipe
from kbundle.model.records import encoded
from kbundle.model.requests import Request
from kbundle.model.targets import Target
from kbundle.model.warning import warning
from kbundle.model.winners import Winner
from kbundle.providers.captured import savings, surroundings
from kbundle.providers.captured.layout import (
    builds_of,
    compile_needs,
    lay_out,
    notes_on,
    with_launches,
)
from kbundle.providers.captured.needs import Needs, sha256_of
from kbundle.providers.captured.options import why_unproven
from kbundle.providers.captured.other_cards import why_no_target, why_not_replayed
from kbundle.providers.captured.releases import makers_of, why_other_release, why_other_version
from kbundle.providers.captured.size_risks import size_risks
from kbundle.providers.captured.untuned import of_autotuners, of_options
from kbundle.providers.captured.winners import still_stands
from kbundle.providers.provider import (
    BucketName,
    Built,
    Provider,
    Pruned,
    Rejection,
    Remaining,
    Results,
    Selection,
    Task,
)
from kbundle.recording.journal import Entries, of_kind, uncaptured_in
from kbundle.recording.traces import CaptureDigest, Trace
from kbundle.system.frames import shorten
from kbundle.toolkit import loading
from kbundle.tuning.records import Result, result_key
from kbundle.tuning.usable import Verdict

_NO_TRACE = "Captured kernels are known only from a trace of today's program. Run `kbundle replay`."
_NO_DECISIONS = "has no record of the choices that Inductor makes by timing"


class Captured(Provider):
    name = "captured"
    how_to_launch = "launch or warm up a JIT's kernel that `skip` does not list"
    surrounding = staticmethod(surroundings.surrounding)

    def __init__(self, recipe: ParsedRecipe, results: Results, shipped: Bundle | None) -> None:
        super().__init__(recipe, results, shipped)
        self.is_used, self.settings = bool(recipe.capture), recipe.capture or CaptureSettings()

    def owns(self, jit: str | None) -> bool:
        return jit is not None

    def judge(self, result: Result) -> Verdict:
        if not self.is_used or self.settings.skips(result.kernel):
            return "gone"
        where = result.device, result.target
        return Winner(
            result.tuning_key,
            *where,
            result.winner.tune,
            *result.times,
            jit=result.jit,
            timings=result.timings,
        )

    def abandoned(self) -> set[str]:
        """Only a trace of every workload on a device shows that a kernel is gone from it."""
        workloads, kernels = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for trace in map(Trace.read, self.recipe.trace_folder.glob("*.json")):
            if trace.capture:
                workloads[trace.device.name].add(trace.workload)
                kernels[trace.device.name] |= {item.key.kernel for item in trace.capture.winners}
        known = {name for name, seen in workloads.items() if seen >= self.recipe.workloads.keys()}
        on_known = (result for result in self.tuning.usable if result.device.name in known)
        return {item.key for item in on_known if item.kernel not in kernels[item.device.name]}

    def build(self, task: Task) -> Built:
        """From those of the recipe's traces that are usable."""
        usable = {}
        for path in sorted(self.recipe.trace_folder.glob("*.json")):
            with suppress(RecordError, StaleError):
                self._needs(Selection({path: (trace := Trace.read(path))}))
                usable[path] = trace
        results = compile_needs(needs := self._needs(Selection(usable)), task)
        failed = [
            Rejection.of(result.wanted.candidate, result.wanted.target, result.rejection)
            for result in results
            if result.rejection is not None
        ]
        cached = sum(item.cached and item.call.code_key not in task.fresh for item in results)

        contents = lay_out(self.recipe.name, needs, results)
        return Built(contents, [] if usable else [_NO_TRACE], failed, len(results) - cached, cached)

    def require_built(self) -> None:
        made = self.shipped and self.shipped.capture
        if self.shipped and not (made and vars(self.settings).items() <= vars(made).items()):
            cause = f"{self.recipe.output} was made under another [capture] table."
            raise StaleError(cause, "Run `kbundle ship`.")

    @property
    def devices(self) -> list[Profile]:
        covered = {device.sm for device in self.recipe.devices}
        return [*self.recipe.devices, *(w.device for w in self._winners if w.device.sm in covered)]

    def describe(self) -> Any:
        return self.settings.to_json() | {"winners": encoded(self._winners)}

    def trouble(self, scratch: Path) -> str | None:
        return (escaped := listing(surroundings.escaped(scratch), most=4)) and (
            f"compiled {escaped} in a process that capture did not reach. "
            "Install kbundle for that Python, and start it without -S and with its environment."
        )

    def review(self, workload: str, entries: Entries) -> None:
        if lines := {
            f"  {shorten(e['file'], self.recipe.folder)}:{e['line']}: {e['kernel']}: "
            f"{e['cause'].removeprefix(e['kernel'] + ': ')}\n"
            for e in of_kind("uncaptured", entries)
        }:
            cause = f"Workload {workload} has kernels that cannot be captured:\n"
            raise WorkloadError(
                cause + "".join(sorted(lines)),
                "Change them, or leave them to their JIT by listing their names in `skip`.",
            )

    def annotate(self, trace: Trace, entries: Entries) -> Trace:
        given = {compact(entry["winner"]): entry["winner"] for entry in of_kind("winner", entries)}
        winners = (Winner.from_json(given[text]) for text in sorted(given))
        asked = [use.specialization for use in trace.uses if use.specialization]
        paths = {path for wanted in asked for path in wanted.definitions.files}
        files = {path: found for path in paths if (found := sha256_of(self.recipe.folder / path))}
        own = tuple(winner for winner in winners if winner.device == trace.device)
        made = [entry["build"] for entry in of_kind("build", entries)]
        made = made if trace.on_device else with_launches(made, entries)
        builds = distinct(build for build in made if build.device in (None, trace.device))
        used = {jit for wanted in asked for jit in makers_of(wanted.jit, wanted.kernel)}
        used |= {build.tool for build in builds}
        releases = {e["jit"]: e["release"] for e in of_kind("release", entries) if e["jit"] in used}
        waited = frozenset(entry["digest"] for entry in of_kind("waited", entries))
        never_launched = waited - {wanted.definitions.digest for wanted in asked}
        left = frozenset(item.portable() for item in uncaptured_in(entries))
        capture = CaptureDigest(
            self._digest(trace.device),
            files,
            own,
            True,
            builds,
            never_launched,
            releases,
            uncaptured=left,
        )
        return replace(trace, capture=capture)

    def notes(self, entries: Entries, *, is_whole: bool) -> Iterator[str]:
        yield from of_options(entries)
        yield from size_risks(entries)
        skipped = {entry["kernel"] for entry in of_kind("skipped", entries)}
        if names := listing(sorted(skipped), most=4):
            yield warning(
                "kernel-skipped",
                f"`skip` leaves {names} to a JIT, so production still compiles, and needs its "
                "compiler.",
            )
        if rounds := {entry["kernel"]: entry["count"] for entry in of_kind("rounds", entries)}:
            yield warning(
                "run-per-config",
                f"Later launches may depend on which config of {listing(sorted(rounds), most=4)} "
                f"wins, so the program ran for each, up to {max(rounds.values())} times. Once it "
                'is tuned, or with untuned = "first", it runs once.',
            )
        for pattern in self.settings.skip if is_whole else ():
            if not any(fnmatchcase(kernel, pattern) for kernel in skipped):
                yield warning(
                    "pattern-unmatched",
                    f"`skip` has {pattern!r}, which no kernel matches. Names start with a module.",
                )

    def remaining(self, entries: Entries) -> Iterable[Remaining]:
        return savings.remaining(entries)

    def admit(self, place: str, request: Request) -> None:
        if not self.is_used:
            raise RecordError(
                f"{place}: {request.kernel} is a captured kernel, and the recipe has no [capture].",
                "Add that table, or remove the line.",
            )

    def prune(self, selection: Selection, task: Task) -> Pruned:
        for path, trace in selection.traces.items():
            if not (trace.capture or path in selection.external):
                raise trace.stale(path, "was made before the recipe had [capture]")
        needs = self._needs(selection)
        results = compile_needs(needs, task)
        for result in results:
            if result.rejection is not None and (place := needs.logged.get(result.call)):
                with selection.line():
                    cause = f"{place}: {result.wanted.kernel} does not compile for that call:"
                    raise RecordError(f"{cause} {result.rejection}\n", "Remove that line.")
        # Not a miss log's device: that has the calls which happened to miss, and no whole workload.
        replayed = frozenset(trace.device for trace in selection.traces.values() if trace.capture)
        if any(request.build for _, request in selection.requests):
            from kbundle.providers.captured.nvcc import questions, rebuilding

            if logged := [*rebuilding.from_log(selection, self.settings)]:
                needs.builds += logged
                needs.releases["nvcc"].add(questions.release_in(questions.among(logged)))
        contents = lay_out(self.recipe.name, needs, results, replayed)
        winners, notes = needs.winners.values(), [*notes_on(needs, results)]
        untuned = [BucketName.of(w.key, w.device) for w in winners if w.time_us is None]
        contents = replace(contents, builds=builds_of(needs, results))
        notes += of_autotuners(winners)
        saved = [
            s for trace in selection.traces.values() for s in savings.savings_of(trace, results)
        ]
        return Pruned(contents, notes, untuned, [*self._stale(winners, contents)], saved)

    def unmet_requirements(self, shipped: Bundle) -> Iterator[str]:
        if problem := why_unproven(shipped):
            yield str(problem)

    def staleness(self, shipped: Bundle, *, insist: bool) -> Iterator[str]:
        is_undecided = shipped.capture and shipped.capture.decided is None
        if is_undecided and _has_inductors(shipped.kernels("captured")):
            yield warning(
                "decisions-missing",
                f"{self.recipe.output.name} {_NO_DECISIONS}, so production may ask for other "
                "kernels. Run `kbundle ship`.",
            )

    @staticmethod
    def device_problems(bundle: Bundle, device: Profile) -> Iterable[Error | str]:
        """They are judged together, since a program may launch others on each card."""
        problem = why_no_target("It has no captured kernels", bundle, device)
        return filter(None, [problem or why_not_replayed(bundle, device)] if bundle.capture else [])

    @staticmethod
    def lacks(bundle: Bundle) -> Iterable[Error]:
        if problem := why_unproven(bundle):
            return [problem]
        jits = {v.specialization.jit for v in bundle.variants() if v.specialization} & JITS.keys()
        problems: dict[str, Error | None] = {jit: why_other_version(bundle, jit) for jit in jits}
        for jit in JITS.keys() & (bundle.capture.releases if bundle.capture else ()):
            problems[jit] = problems.get(jit) or why_other_release(bundle, jit)
        needed = {item for build in bundle.builds for item in build.environment.items()}
        if unmet := sorted({text for item in needed for text in loading.unmet(dict([item]))}):
            cause = f"{bundle.label} has host code for another machine: {listing(unmet)}."
            problems["host"] = Error(cause, "Run `kbundle ship` on a machine like this one.")
        return filter(None, (problems[name] for name in sorted(problems)))

    @property
    def _winners(self) -> list[Winner]:
        return [winner for winners in self.tuning.winners.values() for winner in winners]

    def _digest(self, device: Profile) -> str:
        """Of what decides which candidates a workload asks for on `device`."""
        alike = (winner for winner in self._winners if winner.device.sm == device.sm)
        own = [[vars(w.key), w.device.name, w.config, *filter(None, [w.timings])] for w in alike]
        keys = [sorted(self.settings.skip), self.settings.untuned, sorted(own, key=compact)]
        return digest(keys + ["host_code"] * self.settings.host_code)

    def _needs(self, selection: Selection) -> Needs:
        for path, trace in selection.traces.items():
            if trace.capture and trace.capture.settings != self._digest(trace.device):
                raise trace.stale(path, "was made under another [capture] table or other winners")
            kernels = (use.candidate.kernel for use in trace.uses)
            if trace.capture and not trace.capture.decides and _has_inductors(kernels):
                raise trace.stale(path, _NO_DECISIONS)
        return Needs(self.settings, self.recipe.folder, selection)

    def _stale(self, winners: Iterable[Winner], shipped: Contents) -> Iterator[BucketName]:
        used = {result_key(winner.key, winner.device) for winner in winners if winner.candidate}
        variants: defaultdict[tuple[str | None, Target], list[Variant]] = defaultdict(list)
        for variant in shipped.variants:
            assert variant.specialization is not None
            for owner in (variant.candidate.kernel, variant.specialization.jit):
                variants[owner, variant.target].append(variant)
        for result in self.tuning.usable:
            # An autotuner need not have the name of what it launches.
            own = variants[result.kernel, result.target] or variants[result.jit, result.target]
            if result.key in used and not any(still_stands(result, variant) for variant in own):
                yield BucketName.of(result.tuning_key, result.device)


def _has_inductors(kernels: Iterable[str]) -> bool:
    return any(kernel.startswith(JITS["inductor"].prefix) for kernel in kernels)
