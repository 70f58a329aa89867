"""Finds the code for a call in one served bundle, or says why there is none."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from kbundle.bundle.format import Capture
from kbundle.bundle.reader import Bundle
from kbundle.hooks.table import JITS
from kbundle.model.builds import Build, from_nearest
from kbundle.model.catalog import Family
from kbundle.model.code import Variant
from kbundle.model.devices import Profile, typical_device
from kbundle.model.errors import BundleError, Error, KernelMissingError, listing
from kbundle.model.requests import Request
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target, fitting
from kbundle.model.winners import Winner
from kbundle.providers.captured import explaining
from kbundle.providers.captured.answers import (
    Code,
    Mode,
    TunedCall,
    choice_of,
    new_residency,
    stats_of,
)
from kbundle.providers.captured.options import ServeOptions, why_unproven
from kbundle.providers.captured.other_cards import why_no_target
from kbundle.providers.captured.releases import makers_of, why_other_release, why_other_version
from kbundle.providers.captured.served_host_code import ServedHostCode
from kbundle.providers.captured.shipped import Shipped
from kbundle.providers.captured.winners import nearest_first
from kbundle.recording.misses import MissLog
from kbundle.runtime.launch.library import Stats
from kbundle.toolkit import loading

_CONSENT = "If you trust the bundle, pass --host-code or host_code=True."


class ServedBundle:
    def __init__(self, options: ServeOptions, opened: Bundle | BundleError) -> None:
        self.options, self._opened = options, opened
        self.damage = None if isinstance(opened, Bundle) else opened
        """The damage that was found, if any. After that nothing more is taken from the bundle."""
        self.log = MissLog.if_wanted(opened.name) if isinstance(opened, Bundle) else None
        self.compiles = self.misses = 0
        self.is_trusted = options.host_code
        """Whether kernels that need the bundle's host code count as being there."""
        self.flaws: set[str] = set()
        """The causes that this bundle has given for serving nothing at all."""
        self._kernels: dict[tuple[str, Target], Shipped] = {}
        self._sources: dict[tuple[str, str], bool] = {}
        self._anonymous: dict[str, tuple[str, list[str]]] = {}
        self.host = ServedHostCode(opened) if isinstance(opened, Bundle) else None
        self._residency = new_residency(lambda number: self._bundle.module(number))

    def stats(self) -> Stats:
        return stats_of(self._residency, self.compiles, self.misses)

    def skips(self, kernel: str) -> bool:
        return bool(self._capture and self._capture.skips(kernel))

    @property
    def mode(self) -> Mode:
        if isinstance(self._opened, Bundle) and not (self._capture and self._capture.host_code):
            return Mode.OFF
        return Mode.LOAD if self.options.host_code else Mode.WITHHELD

    @property
    def expects_host_code(self) -> bool:
        """Whether the recipe or the user asked for host code, so that tracing gets a warning."""
        return self.options.host_code or (self.mode is not Mode.OFF and bool(self.host))

    def device_of(self, sm: int) -> Profile | None:
        """Return a card of this capability that the bundle serves, preferring a replayed one."""
        capture = None if self.damage else self._bundle.capture
        if not (capture and fitting(capture.targets, sm)):
            return None
        replayed = (card for card in capture.devices if card.sm == sm)
        return min(replayed, key=lambda card: card.id, default=typical_device(sm))

    def has_other_version(self, jit: str) -> bool:
        return not self.damage and why_other_version(self._bundle, jit) is not None

    def was_never_launched(self, wanted: Specialization) -> bool:
        capture = None if self.damage else self._bundle.capture
        return bool(capture and wanted.definitions.digest in capture.never_launched)

    @property
    def decided(self) -> str:
        return (self._capture and self._capture.decided) or ""

    def builds(self, asked: Build) -> list[Build]:
        """Return the host code that fits. Its bytes are read here, so that damage is a miss."""
        if not (self.host and self.options.host_code) or self._why_no_builds(asked):
            return []
        try:
            return [_in_memory(build) for build in self.host.alike(asked) if build.artifacts]
        except BundleError as error:
            self.damage = error
            return []

    def hints(self, asked: Build) -> list[Build]:
        """Return the records of a graph's size hints. They are data, and need no consent."""
        try:
            found = self.host.alike(asked) if self.host and not self.damage else []
            return [_in_memory(b) for b in found if b.artifacts and not b.needs_consent]
        except BundleError as error:
            self.damage = error
            return []

    def prebuilt(self, asked: Build) -> Build | None:
        """Return a prebuilt file with its bytes, if they may be used here."""
        found = self.listed(asked)
        if not (found and found.artifacts) or (found.needs_consent and not self.options.host_code):
            return None
        try:
            return None if loading.unmet(found.environment) else _in_memory(found)
        except BundleError as error:
            self.damage = error
            return None

    def listed(self, asked: Build) -> Build | None:
        """Return the bundle's record of a prebuilt file, without reading any artifact."""
        try:
            return self.host.prebuilt(asked) if self.host and not self.damage else None
        except BundleError as error:
            self.damage = error
            return None

    def why_withheld(self, asked: Build) -> Error | None:
        """Say why the bundle withholds a prebuilt library that it has, for this or any release."""
        if not (found := self.listed(asked)):
            is_library = not self.damage and any(
                build.needs_consent for build in self._bundle.builds if build.name == asked.name
            )
            return why_other_release(self._bundle, asked.tool) if is_library else None
        subject = f"{self._bundle.label} has {asked.name}"
        if found.needs_consent and not self.is_trusted:
            return KernelMissingError(f"{subject}, which is host code.\n", _CONSENT)
        if unmet := listing(loading.unmet(found.environment)):
            cause = f"{subject}, which this machine cannot load: {unmet}.\n"
            return KernelMissingError(cause, "Run `kbundle ship` on a machine like this one.")
        return None

    def why_no_prebuilt(self, asked: Build, what: str) -> Error:
        if problem := self.damage or why_other_release(self._bundle, asked.tool):
            return problem
        lack = f"{self._bundle.label} lacks {what} ({asked.name})"
        others = self._bundle.inputs(asked.tool, asked.name) if asked.needs_consent else {}
        if difference := from_nearest(others.values(), asked.inputs):
            lack += f": {difference}"
        fix = "Have a workload use it, then run `kbundle ship`."
        return KernelMissingError(f"{lack}.\n", fix)

    def has_build(self, asked: Build) -> bool:
        with suppress(BundleError):
            return not self.damage and bool(self._bundle.inputs(asked.tool, asked.name))
        return False

    def why_traced(self, asked: Build) -> str:
        """Say why a JIT has to trace, in words that complete "NAME is traced, since ..."."""
        if problem := self._why_no_builds(asked):
            return problem.cause.rstrip(".")
        if self.mode is Mode.OFF:
            return f"{self._bundle.label} has no host code. Ship it with `host_code = true`"
        if not self.is_trusted:
            return f"the host code in {self._bundle.label} is left unused. {_CONSENT[:-1]}"
        assert self.host is not None
        try:
            return self.host.why_lacking(asked)
        except BundleError as error:
            return error.cause.rstrip(".")

    def family(self, kernel: str) -> Family | None:
        with suppress(BundleError):
            if isinstance(self._opened, Bundle):
                return self._opened.family(kernel, "captured")
        return None

    def why_unusable(self, jit: str, device: Profile) -> Error | None:
        """Why the bundle can serve nothing at all of one JIT's on `device`."""
        return (
            self.damage
            or why_unproven(self._bundle)
            or why_no_target(f"{self._bundle.label} has nothing", self._bundle, device)
            or why_other_version(self._bundle, jit)
        )

    def as_shipped(self, wanted: Specialization) -> Specialization:
        """Return the call as this bundle knows it, where modules or tools have other names."""
        capture = None if self.damage else self._bundle.capture
        digest = wanted.definitions.digest
        with suppress(BundleError):
            if capture and wanted.assembler and len(wanted.files) > 1:
                wanted = replace(wanted, assembler=self._assembler_name(wanted, capture.targets))
            if capture and capture.aliases and not self._has_source(wanted):
                from kbundle.providers.captured.jobs import backend_of

                backend = backend_of(wanted.jit)
                if digest not in self._anonymous:
                    self._anonymous[digest] = backend.anonymous(wanted.definitions) or ("", [])
                hint, own = self._anonymous[digest]
                for modules in capture.aliases.get(hint, ()):
                    other = backend.renamed(wanted, dict(zip(own, modules, strict=False)))
                    if self._has_source(other):
                        return other
        return wanted

    def find(self, wanted: Specialization, device: Profile) -> Variant | None:
        """Return the exact candidate, or else the one that assumes the most and nothing false."""
        try:
            if wanted.is_traced:
                return self._traced(wanted.jit, wanted.kernel, wanted.definitions.digest, device)
            for target in self._targets(wanted.jit, device):
                exact = self._bundle.compiled_for(wanted, target)
                if found := exact or self._shipped(wanted.kernel, target).best(wanted, device):
                    return found
        except BundleError as error:
            self.damage = error
        return None

    def code(self, request: Request, found: Variant) -> Code | None:
        try:
            module, launcher = self._bundle.module(found.module), self._launcher(found)
            data = launcher.read("launcher") if launcher and self.options.host_code else None
        except BundleError as error:
            self.damage = error
            return None
        if launcher and not self.is_trusted:
            return None
        return Code(found, module, self._residency, choice_of(request, found, self._bundle), data)

    def known_unusable(self, wanted: Specialization, device: Profile) -> bool:
        """Whether the workloads asked for this too, and found that it cannot be compiled or run."""
        keys = {replace(wanted, target=t).code_key for t in self._targets(wanted.jit, device)}
        family = self.family(wanted.kernel)
        return bool(family and keys & family.exemptions.unusable_candidates)

    def winners(self, call: TunedCall) -> Iterator[Winner]:
        key, targets = call.key, self._targets(call.jit, call.device)
        if targets and not self.family(key.kernel) and (wanted := call.wanted(0)):
            key = replace(key, kernel=self.as_shipped(wanted).kernel)
        if not (targets and (family := self.family(key.kernel))):
            return iter(())
        tuned = [target for target in targets if any(w.target == target for w in family.winners)]
        found = nearest_first(family.winners, key, call.device, (tuned or targets)[0])
        return (replace(w, key=replace(w.key, kernel=call.key.kernel)) for w in found)

    def explain(self, wanted: Specialization, device: Profile, objection: str | None) -> Error:
        """Explain a miss, naming only what differs from the nearest shipped candidate."""
        found = self.find(wanted, device)
        problem = self.why_unusable(wanted.jit, device)
        if found and not (problem or self.is_trusted) and self._launcher(found):
            cause = f"has {JITS[wanted.jit].title} kernels, which need its host code.\n"
            problem = KernelMissingError(f"{self._bundle.label} {cause}", _CONSENT)
        makers = makers_of(wanted.jit, wanted.kernel)
        releases = (why_other_release(self._bundle, jit) for jit in makers)
        if problem := problem or next(filter(None, releases), None):
            self.flaws.add(problem.cause)
            return problem
        if objection:
            return explaining.other_code(self._bundle, wanted.kernel, objection)
        targets = self._targets(wanted.jit, device)
        similar = (self._shipped(wanted.kernel, target).nearest(wanted) for target in targets)
        if nearest := next(filter(None, similar), None):
            return explaining.other_candidate(self._bundle, wanted, nearest, device)
        return explaining.no_kernel(self._bundle, wanted.kernel, targets[0], device)

    @property
    def _capture(self) -> Capture | None:
        return self._opened.capture if isinstance(self._opened, Bundle) else None

    def _why_no_builds(self, asked: Build) -> Error | None:
        assert asked.device is not None
        return self.why_unusable(JITS[asked.tool].compiles_with or asked.tool, asked.device)

    def _launcher(self, found: Variant) -> Build | None:
        made = found.specialization
        return self.host.launcher(made.jit, made.definitions.digest) if self.host and made else None

    @property
    def _bundle(self) -> Bundle:
        assert isinstance(self._opened, Bundle)
        return self._opened

    def _targets(self, jit: str, device: Profile) -> list[Target]:
        capture = None if self.why_unusable(jit, device) else self._bundle.capture
        return fitting(capture.targets, device.sm) if capture else []

    def _traced(self, jit: str, kernel: str, digest: str, device: Profile) -> Variant | None:
        """Find a traced kernel by its definitions alone, whatever arguments it was traced with."""
        places = ((kernel, str(target), digest) for target in self._targets(jit, device))
        found = (self._bundle.variants(*place, tags=["specialization"]) for place in places)
        return next(chain.from_iterable(found), None)

    def _shipped(self, kernel: str, target: Target) -> Shipped:
        if (key := (kernel, target)) not in self._kernels:
            variants = self._bundle.variants(kernel, str(target), tags=["specialization"])
            self._kernels[key] = Shipped(variants)
        return self._kernels[key]

    def _assembler_name(self, wanted: Specialization, targets: Iterable[Target]) -> str | None:
        """Return which of the assembler's names in `wanted.files` the kernel shipped under."""
        known = {name for t in targets for name in self._shipped(wanted.kernel, t).assemblers}
        return next((name for name in wanted.files if name in known), wanted.assembler)

    def _has_source(self, wanted: Specialization) -> bool:
        capture, kernel, digest = self._bundle.capture, wanted.kernel, wanted.definitions.digest
        if (kernel, digest) not in self._sources:
            places = (
                ((kernel, str(target), digest) for target in capture.targets) if capture else ()
            )
            found = (self._bundle.variants(*place, tags=["specialization"]) for place in places)
            self._sources[kernel, digest] = any(next(variants, None) for variants in found)
        return self._sources[kernel, digest]


def _in_memory(build: Build) -> Build:
    artifacts = tuple(replace(item, data=bytes(item.data)) for item in build.artifacts)
    return replace(build, artifacts=artifacts)
