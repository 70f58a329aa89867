"""Works out which declared candidates to ship: those of the traces, the miss logs and `keep`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from kbundle.model.candidates import Bucket
from kbundle.model.catalog import Catalog, Exemptions, Family, candidate_key
from kbundle.model.code import Variant
from kbundle.model.devices import Profile
from kbundle.model.errors import ArgumentError, KernelMissingError
from kbundle.model.recipe import KernelSpec
from kbundle.model.requests import Request
from kbundle.model.targets import Target
from kbundle.model.winners import TuningKey, applicable
from kbundle.providers.declared.preferred import passed_over
from kbundle.providers.provider import BucketName, unservable
from kbundle.recording.traces import Trace
from kbundle.recording.uses import Use
from kbundle.runtime.dispatch.choice import choose
from kbundle.runtime.dispatch.preferences import Preferences


class Needs:
    def __init__(self, build: Catalog, families: Mapping[str, Family]) -> None:
        self._build, self._families = build, families
        self.kept: defaultdict[tuple[str, Target, int], set[str]] = defaultdict(set)
        """The reasons for shipping each variant, by kernel, target and ordinal."""
        self.exemptions: defaultdict[str, Exemptions] = defaultdict(Exemptions)
        self._uses: set[tuple[Profile, int, Use]] = set()
        """Each use, with its device and its combination of `params`."""

    def add_trace(self, path: Path, trace: Trace) -> None:
        for use in (use for use in trace.uses if not use.jit):
            name, target = use.candidate.kernel, use.target
            rules = self._families[name].rules if name in self._families else None
            ordinal = rules.ordinal(use.candidate.params) if rules else None
            subject = f"names {use.candidate} for {target}, which the"
            built = rules and target in rules.targets
            if not (rules and built) or ordinal is None or not rules.declares(ordinal, target):
                raise trace.stale(path, f"{subject} recipe no longer has")
            if not (variant := self._build.variant(name, target, ordinal)):
                raise trace.stale(
                    path, f"{subject} compiler now rejects: `kbundle build` shows why"
                )
            self._add(variant, use, trace.device, trace.label)
        for name, then in trace.kernels.items():
            self.exemptions[name] |= then.exemptions

    def add_request(self, place: str, request: Request) -> None:
        try:
            choice = choose(self._build, Preferences(self._families[request.kernel], request))
        except (KernelMissingError, ArgumentError) as error:
            raise unservable(place, error.cause) from None
        got = choice.variant
        use = Use(got.candidate, got.target, choice.bucket, choice.specialized)
        self._add(got, use, request.device, f"miss log on {request.device.id}")
        unusable = frozenset(passed_over(choice.family, choice) or ())
        self.exemptions[request.kernel] |= Exemptions(unusable)

    def add_rules(self, kernels: Mapping[str, KernelSpec]) -> None:
        """Add the candidates that `keep` asks for, and then those that `generic` asks for."""
        for name, spec in kernels.items():
            for target, ordinal, rule in spec.kept():
                if self._build.variant(name, target, ordinal):
                    reason = "keep = true" if rule.text == "True" else f"keep: {rule.text}"
                    self.kept[name, target, ordinal].add(reason)
                else:
                    rejected = candidate_key(spec.rules.candidate(ordinal), target)
                    self.exemptions[name] |= Exemptions(frozenset([rejected]))
        for name, target, ordinal in list(self.kept):
            rules = kernels[name].rules
            least = {param: min(rules.params.choices[param]) for param in kernels[name].generic}
            generic = rules.ordinal({**rules.space.values(ordinal), **least})
            if generic is None or generic == ordinal:
                continue
            if self._build.variant(name, target, generic):
                self.kept[name, target, generic].add("generic = true")

    def families(self) -> list[Family]:
        """Return the families as they ship, with their recorded buckets and exemptions."""
        recorded: defaultdict[str, set[tuple[int, Bucket]]] = defaultdict(set)
        for _, combination, use in self._uses:
            recorded[use.candidate.kernel].add((combination, use.bucket))
        return [
            replace(family, recorded=frozenset(recorded[name]), exemptions=self.exemptions[name])
            for name, family in self._families.items()
        ]

    def untuned(self) -> Iterator[BucketName]:
        """Yield the buckets that were used and have no winner of their own."""
        uses = ((device, number, use) for device, number, use in self._uses if not use.specialized)
        open_ones = {(d, n, use.candidate.kernel, use.target, use.bucket) for d, n, use in uses}
        for device, combination, name, target, bucket in open_ones:
            rules, winners = self._families[name].rules, self._families[name].winners
            tuned = applicable(winners, rules.span(combination), device, target)
            if rules.tune.names and bucket not in tuned:
                params = rules.params.values(combination)
                yield BucketName.of(TuningKey(name, params, rules.bucket_names, bucket), device)

    def _add(self, variant: Variant, use: Use, device: Profile, reason: str) -> None:
        name = use.candidate.kernel
        self.kept[name, use.target, variant.ordinal].add(reason)
        self._uses.add((device, self._families[name].rules.combination(variant.ordinal), use))
