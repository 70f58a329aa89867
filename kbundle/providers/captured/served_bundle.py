"""One served bundle: finds the code for a call in it, or says why there is none."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from kbundle.bundle.reader import Bundle
from kbundle.hooks.table import JITS
from kbundle.model.candidates import describe, describe_only, differing
from kbundle.model.captured import answers_alike
from kbundle.model.catalog import Family
from kbundle.model.code import Variant
from kbundle.model.devices import Profile, typical_device
from kbundle.model.errors import BundleError, Error, KernelMissingError
from kbundle.model.requests import Request
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target, fitting
from kbundle.model.winners import Winner
from kbundle.providers.captured.answers import Code, TunedCall, choice_of, new_residency, stats_of
from kbundle.providers.captured.options import ServeOptions, why_other_version, why_unproven
from kbundle.providers.captured.other_cards import recipe_entry, why_no_target, why_not_replayed
from kbundle.providers.captured.served_host_code import ServedHostCode
from kbundle.providers.captured.shipped import Shipped
from kbundle.providers.captured.winners import nearest_first
from kbundle.recording.misses import MissLog
from kbundle.runtime.launch.library import Stats

_SHIP = "Run `kbundle ship`."


class ServedBundle:
    def __init__(self, options: ServeOptions, opened: Bundle | BundleError) -> None:
        self.options, self._opened = options, opened
        self.damage = None if isinstance(opened, Bundle) else opened
        """Once it is found, nothing more is taken from the bundle."""
        self.log = MissLog.if_wanted(opened.name) if isinstance(opened, Bundle) else None
        self.compiles = self.misses = 0
        self.is_trusted = options.host_code
        """Whether kernels that need its host code count as being there."""
        self.flaws: set[str] = set()
        """The causes that it has given for serving nothing at all."""
        self._kernels: dict[tuple[str, Target], Shipped] = {}
        self._sources: dict[tuple[str, str], bool] = {}
        self._anonymous: dict[str, tuple[str, list[str]]] = {}
        self.host = (
            ServedHostCode(opened, has_consent=options.host_code)
            if isinstance(opened, Bundle)
            else None
        )
        self._residency = new_residency(lambda number: self._bundle.module(number))

    def stats(self) -> Stats:
        return stats_of(self._residency, self.compiles, self.misses)

    def skips(self, kernel: str) -> bool:
        capture = self._opened.capture if isinstance(self._opened, Bundle) else None
        return bool(capture and capture.skips(kernel))

    def captures(self, jit: str) -> bool:
        if not (capture := self._opened.capture if isinstance(self._opened, Bundle) else None):
            return True
        return capture.host_code or not JITS[jit].needs_host_code

    def device_of(self, sm: int) -> Profile | None:
        """A card of this capability that it serves: one that was replayed, if there is any."""
        capture = None if self.damage else self._bundle.capture
        if not (capture and fitting(capture.targets, sm)):
            return None
        return next((card for card in capture.devices if card.sm == sm), typical_device(sm))

    def has_other_version(self, jit: str) -> bool:
        return not self.damage and why_other_version(self._bundle, jit) is not None

    def was_idle(self, wanted: Specialization) -> bool:
        capture = None if self.damage else self._bundle.capture
        return bool(capture and wanted.definitions.digest in capture.idle)

    def shortcut(self, jit: str, kernel: str, key: str, device: Profile) -> Code | None:
        """A key that the workloads saw lead to two kernels is not to be trusted."""
        try:
            digests = self.host.variants(jit, key, device) if self.host else set()
            if len(digests) != 1 or not (hosts := self.host_code(jit, key, device)):
                return None
            found = self._traced(jit, kernel, digests.pop(), device)
        except BundleError as error:
            self.damage = error
            return None
        if not (found and found.specialization):
            return None
        return self.code(Request.of(found.specialization, device), found, *hosts)

    @property
    def decided(self) -> str:
        capture = self._opened.capture if isinstance(self._opened, Bundle) else None
        return (capture and capture.decided) or ""

    def host_code(self, jit: str, key: str, device: Profile) -> list[bytes]:
        try:
            is_usable = not self.why_unusable(JITS[jit].compiles_with or jit, device)
            return self.host.code(jit, key, device) if self.host and is_usable else []
        except BundleError as error:
            self.damage = error
            return []

    def family(self, kernel: str) -> Family | None:
        with suppress(BundleError):
            if isinstance(self._opened, Bundle):
                return self._opened.family(kernel, "captured")
        return None

    def why_unusable(self, jit: str, device: Profile) -> Error | None:
        """Why the bundle can serve nothing at all of one JIT's on `device`."""
        problem: Error | None
        if problem := self.damage or why_unproven(self._bundle):
            return problem
        problem = why_no_target(f"{self._bundle.label} has nothing", self._bundle, device)
        if JITS[jit].needs_host_code and not self.is_trusted:
            problem = problem or KernelMissingError(
                f"{self._bundle.label} has {JITS[jit].title} kernels, which need its host code.\n",
                "If you trust the bundle, pass --host-code or host_code=True.",
            )
        return problem or why_other_version(self._bundle, jit)

    def as_shipped(self, wanted: Specialization) -> Specialization:
        """The call as this bundle would know it: its modules or its tool may have other names."""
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
        """The exact candidate, or else the one that assumes the most and nothing false."""
        try:
            if JITS[wanted.jit].traces:
                return self._traced(wanted.jit, wanted.kernel, wanted.definitions.digest, device)
            for target in self._targets(wanted.jit, device):
                exact = self._bundle.compiled_for(wanted, target)
                if found := exact or self._shipped(wanted.kernel, target).best(wanted, device):
                    return found
        except BundleError as error:
            self.damage = error
        return None

    def code(self, request: Request, found: Variant, host: bytes | None = None) -> Code | None:
        assert self.host is not None
        try:
            module, made = self._bundle.module(found.module), found.specialization
            if made and JITS[made.jit].needs_host_code and not host:
                host = next(iter(self.host.code(made.jit, made.definitions.digest, None)), None)
        except BundleError as error:
            self.damage = error
            return None
        return Code(found, module, self._residency, choice_of(request, found, self._bundle), host)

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

    def explain(self, wanted: Specialization, device: Profile) -> Error:
        """Names only what differs from the nearest candidate that is shipped."""
        if problem := self.why_unusable(wanted.jit, device):
            self.flaws.add(problem.cause)
            return problem
        cause, fix = self._cause_and_fix(wanted, device)
        # On another card the usual fix would not help: the workload launches it already.
        card = why_not_replayed(self._bundle, device) if fix != _SHIP else None
        return KernelMissingError(f"{cause}\n", card or fix)

    @property
    def _bundle(self) -> Bundle:
        assert isinstance(self._opened, Bundle)
        return self._opened

    def _targets(self, jit: str, device: Profile) -> list[Target]:
        capture = None if self.why_unusable(jit, device) else self._bundle.capture
        return fitting(capture.targets, device.sm) if capture else []

    def _traced(self, jit: str, kernel: str, digest: str, device: Profile) -> Variant | None:
        """Whatever arguments the trace was made with."""
        places = ((kernel, str(target), digest) for target in self._targets(jit, device))
        found = (self._bundle.variants(*place, tags=["specialization"]) for place in places)
        return next(chain.from_iterable(found), None)

    def _shipped(self, kernel: str, target: Target) -> Shipped:
        if (key := (kernel, target)) not in self._kernels:
            variants = self._bundle.variants(kernel, str(target), tags=["specialization"])
            self._kernels[key] = Shipped(variants)
        return self._kernels[key]

    def _assembler_name(self, wanted: Specialization, targets: Iterable[Target]) -> str | None:
        """`files` has every name of the call's assembler, and a kernel was shipped under one."""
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

    def _cause_and_fix(self, wanted: Specialization, device: Profile) -> tuple[str, str]:
        label, kernel, asked = self._bundle.label, wanted.kernel, wanted.candidate.params
        targets = self._targets(wanted.jit, device)
        found = (self._shipped(kernel, target).nearest(wanted) for target in targets)
        if (nearest := next(filter(None, found), None)) is None:
            return (
                f"{label} has no {kernel} for {targets[0]}.",
                "Launch it in a workload or add it to `skip`, then run `kbundle ship`.",
            )
        names = [] if nearest.serves(wanted) else differing(asked, nearest.candidate.params)
        if names:
            return (
                f"{label} has no {kernel} with {describe_only(asked, names)} for {nearest.target} "
                f"(the nearest has {describe_only(nearest.candidate.params, names)}).",
                "Launch it in a workload, or give the miss log to `kbundle prune --trace`.",
            )
        if nearest.definitions.digest == wanted.definitions.digest and not answers_alike(
            nearest, device
        ):
            return (
                f"{label} has {kernel} for a device with {describe(nearest.asked)}, which it asked "
                "about as it compiled.",
                f"Add {recipe_entry(device)} to `devices`, then run `kbundle ship`.",
            )
        if JITS[wanted.jit].traces:
            return (
                f"{label} has {kernel} as it was traced from something else: an argument, an "
                "option, its source, a helper, a header or a value that it reads is different.",
                "Run `kbundle ship`, with a workload that makes this call.",
            )
        if wanted.assembler not in (None, nearest.assembler):
            return (
                f"{label} has {kernel} from another assembler.",
                "Run `kbundle ship` with this one.",
            )
        if nearest.definitions.digest == wanted.definitions.digest:
            return (
                f"{label} has other code for {kernel} than its JIT would make here: the program "
                "has patched the JIT, or given an attribute to something that the kernel reads.",
                "Undo that, or add the kernel to `skip` and run `kbundle ship`.",
            )
        return (
            f"{label} has {kernel} from other source: the kernel, a function that it calls or a "
            "value that they read has changed.",
            _SHIP,
        )
