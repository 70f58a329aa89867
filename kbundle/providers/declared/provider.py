"""The provider of declared kernels, whose candidates are all known before any workload runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kbundle.bundle.format import Origin, family_record
from kbundle.bundle.reader import Bundle
from kbundle.bundle.writer import Contents
from kbundle.compiler.builder import Builder
from kbundle.compiler.sources import Sources
from kbundle.model.catalog import Exemptions, Family, candidate_key
from kbundle.model.code import Variant
from kbundle.model.devices import Profile, typical_device
from kbundle.model.encoding import digest
from kbundle.model.errors import BundleError, Error, StaleError, listing
from kbundle.model.lazy import Lazy
from kbundle.model.recipe import ParsedRecipe, Recipe
from kbundle.model.requests import Request
from kbundle.model.rules import Rules
from kbundle.model.targets import Target, fitting
from kbundle.model.warning import warning
from kbundle.providers.declared import freshness
from kbundle.providers.declared.building import build_all, build_compiled
from kbundle.providers.declared.results import judge, race_terms
from kbundle.providers.provider import (
    BucketName,
    Built,
    Provider,
    Pruned,
    Results,
    Selection,
    Task,
    unservable,
)
from kbundle.recording.journal import Entries, of_kind
from kbundle.recording.traces import DispatchDigest, Trace
from kbundle.runtime.dispatch.errors import no_target
from kbundle.tuning.records import Result
from kbundle.tuning.usable import Verdict


class Declared(Provider):
    name = "declared"
    how_to_launch = "call kbundle.load({bundle!r}) and launch or warm a kernel"

    def __init__(self, recipe: ParsedRecipe, results: Results, shipped: Bundle | None) -> None:
        super().__init__(recipe, results, shipped)
        self.builds_first = recipe.declares_kernels

    @cached_property
    def bundle(self) -> Bundle:
        """The shipped bundle if one was given, or else the build, which must be up to date."""
        if self.shipped:
            return self.shipped
        if not (path := self.recipe.build_path).exists():
            raise StaleError(f"{path} does not exist.", "Run `kbundle build` first.")
        try:
            origin = (bundle := Bundle(path)).origin
        except BundleError as error:
            raise type(error)(error.cause, "Run `kbundle build` to make it again.") from None
        if change := freshness.change_since(self.recipe, origin, self._sources):
            raise StaleError(f"{path} is out of date: {change}.", "Run `kbundle build`.")
        return bundle

    @cached_property
    def complete(self) -> Recipe:
        """The recipe, with its patterns and Python kernels filled in from the bundle."""
        info = self._origin.source_info if self.recipe.source_dependent else {}
        return self.recipe.complete(info)

    @cached_property
    def families(self) -> Mapping[str, Family]:
        """Each kernel's current rules and winners. In a build, the targets are those built."""
        return Lazy(self.complete.kernels, self._family)

    def owns(self, jit: str | None) -> bool:
        return jit is None

    def judge(self, result: Result) -> Verdict:
        spec = self.complete.kernels.get(result.kernel)
        return judge(spec.rules if spec else None, result)

    def rules(self) -> dict[str, Rules]:
        return {name: spec.rules for name, spec in self.complete.kernels.items()}

    def build(self, task: Task) -> Built:
        return build_all(self.recipe, task)

    def confirm_build(self, task: Task) -> Built | None:
        try:
            return build_compiled(self.recipe, self.bundle, task)
        except Error:
            return None

    def require_built(self) -> None:
        _ = self._origin

    @property
    def devices(self) -> list[Profile]:
        """The recipe's devices and the tuned ones that some target fits.

        If there are none, each target gets a typical device.
        """
        families = [self.families[name] for name in self._distinct]
        targets = {target for family in families for target in family.rules.targets}
        tuned = [winner.device for family in families for winner in family.winners]
        runnable = [one for one in (*self.recipe.devices, *tuned) if fitting(targets, one.sm)]
        return runnable or [typical_device(target.sm) for target in sorted(targets)]

    def describe(self) -> Any:
        """Return the rules and race settings. A kernel left out uses the bundle's own record."""
        families = {name: family_record(self.families[name])[1] for name in self._distinct}
        tolerant = replace(self.complete, kernels=self.complete.having(lambda spec: spec.tolerance))
        races = race_terms(tolerant, self._origin.toolchain)
        return {"families": families, "races": races, "patterns": bool(self.complete.matches)}

    def annotate(self, trace: Trace, entries: Entries) -> Trace:
        launched = (use.candidate.kernel for use in trace.uses if not use.jit)
        exempt = defaultdict(Exemptions, dict.fromkeys(launched, Exemptions()))
        for entry in of_kind("exempt", entries):
            if Profile.from_json(entry["device"]) == trace.device:
                exempt[entry["kernel"]] |= Exemptions.from_json(entry["exemptions"])
        names = [name for name in exempt if name in self.families]
        return replace(trace, kernels={n: self._digest(n, trace.device, exempt[n]) for n in names})

    def admit(self, place: str, request: Request) -> None:
        if request.kernel not in self.families:
            raise unservable(place, f"it has no kernel named {request.kernel!r}.")

    def prune(self, selection: Selection, task: Task) -> Pruned:
        recipe = self.complete
        builder = Builder(self.recipe, task.workers, task.progress, self._sources.ready)
        if not recipe.kernels:
            for path, trace in selection.traces.items():
                self._require_current(path, trace)
            origin = Origin(inputs=freshness.fingerprint(recipe, builder.sources, ()))
            return Pruned(Contents(recipe.name, True, origin), [], [], [])
        # Imported late: they bring in the runtime, which a build must not wait for.
        from kbundle.providers.declared.needs import Needs
        from kbundle.providers.declared.pruning import compile_kept

        self._require_every_target()
        names = {*self._ungrouped, *self.tuning.winners, *recipe.having(lambda spec: spec.keep)}
        names.update(request.kernel for _, request in selection.requests)
        for trace in selection.traces.values():
            names.update(trace.kernels, (use.candidate.kernel for use in trace.uses))
        wanted = sorted(filter(self.families.__contains__, names))
        needs = Needs(self.bundle, {name: self.families[name] for name in wanted})
        for path, trace in selection.traces.items():
            needs.add_trace(path, trace)
            self._require_current(path, trace)
        for place, request in selection.requests:
            if self.owns(request.jit):
                with selection.line():
                    needs.add_request(place, request)
        needs.add_rules({name: recipe.kernels[name] for name in wanted})
        contents, notes = compile_kept(recipe, self.bundle, needs, builder)
        if untuned := [*needs.untuned()]:
            kernels = listing(sorted({name.kernel for name in untuned}), most=4)
            text = f"No winner is tuned for {len(untuned)} of the buckets of {kernels}."
            notes = [warning("untuned", f"{text} `kbundle tune` finds winners on a GPU."), *notes]
        return Pruned(contents, notes, untuned, [*self._stale(contents.variants)])

    def unmet_requirements(self, shipped: Bundle) -> Iterator[str]:
        lacking, bundle = {}, self.recipe.output.name
        for name, spec in self.complete.having(lambda spec: spec.keep).items():
            family = shipped.family(name)
            variants = shipped.variants(name) if family else iter(())
            present = {candidate_key(variant.candidate, variant.target) for variant in variants}
            present |= family.exemptions.unusable_candidates if family else set()
            for target, ordinal, _ in spec.kept():
                candidate = spec.rules.candidate(ordinal)
                if (key := candidate_key(candidate, target)) not in present:
                    lacking[key] = f"{candidate} for {target}"
        if names := listing(lacking.values(), most=4):
            yield f"{bundle} lacks what `keep` asks for: {names}. Run `kbundle ship`."

    def staleness(self, shipped: Bundle, *, insist: bool) -> Iterator[str]:
        """Say why the bundle is out of date.

        Missing sources are reported only with `insist`, since a CI gate may have just the bundle
        and the workloads.
        """
        origin, name = shipped.origin, self.recipe.output.name
        if cause := freshness.why_uncheckable(self.complete, origin.inputs, self._sources):
            if insist:
                yield (
                    f"--fresh cannot tell whether {name} is out of date: {cause}. "
                    "Run this beside the sources, on a bundle from today's `kbundle ship`."
                )
            if "paths" not in origin.inputs:
                return
            origin = replace(origin, inputs={**origin.inputs, "paths": {}})
        if change := freshness.change_since(self.recipe, origin, self._sources):
            text = f"{name} is out of date: {change}. Run `kbundle ship`."
            yield text if insist else warning("bundle-stale", text)

    @staticmethod
    def device_problems(bundle: Bundle, device: Profile) -> Iterator[Error]:
        offered: defaultdict[str, set[Target]] = defaultdict(set)
        for variant in bundle.variants(tags=["candidate"]):
            offered[variant.candidate.kernel].add(variant.target)
        if lacking := {name: own for name, own in offered.items() if not fitting(own, device.sm)}:
            yield no_target(f"It has no {listing(lacking)}", set().union(*lacking.values()), device)

    @property
    def _origin(self) -> Origin:
        return self.bundle.origin if self.recipe.declares_kernels else Origin()

    @cached_property
    def _sources(self) -> Sources:
        return Sources(self.recipe.folder)

    @cached_property
    def _ungrouped(self) -> set[str]:
        groups = self.bundle.groups if self.recipe.declares_kernels else []
        return set(self.complete.kernels).difference(*(group.names for group in groups))

    @cached_property
    def _distinct(self) -> list[str]:
        """The kernels' names, without those that only repeat another kernel of their group."""
        names, kernels = {*self._ungrouped, *self.tuning.winners}, self.complete.kernels
        if self.recipe.declares_kernels:
            names.update(self.recipe.programs, (group.names[0] for group in self.bundle.groups))
        return sorted(filter(kernels.__contains__, names))

    def _family(self, name: str) -> Family:
        rules, stored = self.complete.kernels[name].rules, self.bundle.family(name)
        winners = tuple(self.tuning.winners.get(name, ()))
        family = Family(rules) if self.shipped or not stored else stored
        # With no tuning file, the bundle's own winners are used, if the two sets of rules number
        # the candidates alike.
        if self.shipped and stored and not self.recipe.tuning_path.exists():
            winners = stored.winners if _same_numbering(stored.rules, rules) else ()
        return replace(family, winners=winners)

    def _digest(self, kernel: str, device: Profile, exemptions: Exemptions) -> DispatchDigest:
        """Digest what a kernel's choices on `device` currently depend on."""
        family, unusable = self.families[kernel], exemptions.unusable_candidates
        needs = [
            (name, v.function.static_shared, v.function.max_threads, -(-v.function.registers // 8))
            for v in (self.bundle.variants(kernel) if unusable else ())
            if (name := candidate_key(v.candidate, v.target)) in unusable
        ]
        found = DispatchDigest.of(family.rules, family.winners, device)
        return replace(found, exemptions=exemptions, unusable=digest(sorted(needs)))

    def _require_current(self, path: Path, trace: Trace) -> None:
        for name, then in trace.kernels.items():
            now = name in self.families and self._digest(name, trace.device, then.exemptions)
            if not now or now.rules != then.rules:
                raise trace.stale(path, f"was made under other dispatch rules for {name}")
            if now.winners != then.winners:
                raise trace.stale(path, f"was made under other tuned winners for {name}")
            if now.unusable != then.unusable:
                raise trace.stale(path, f"passed over candidates of {name} that have changed since")

    def _require_every_target(self) -> None:
        for name in self._distinct:
            spec = self.complete.kernels[name]
            if (built := self.families[name].rules.targets) != spec.rules.targets:
                raise StaleError(
                    f"{self.recipe.build_path} has {name} for [{listing(map(str, built))}] and the "
                    f"recipe wants [{listing(map(str, spec.rules.targets))}].",
                    "Run `kbundle build` without --target, then `kbundle replay`.",
                )

    def _stale(self, shipped: Sequence[Variant]) -> Iterator[BucketName]:
        by_name = {(variant.candidate, variant.target): variant for variant in shipped}
        for result in self.tuning.usable:
            # The device may run another target today than the one that was raced.
            targets = fitting(self.families[result.kernel].rules.targets, result.device.sm)
            found = (by_name.get((result.candidate, target)) for target in targets)
            variant = next(filter(None, found), None)
            if variant and not result.was_won_by(variant.function):
                yield BucketName.of(result.tuning_key, result.device)


def _same_numbering(one: Rules, other: Rules) -> bool:
    return repr(one.space.to_json()) == repr(other.space.to_json()) and one.tune_by == other.tune_by
