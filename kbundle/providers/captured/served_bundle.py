"""One served bundle: finds the code for a call in it, or says why there is none."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from kbundle.bundle.reader import Bundle
from kbundle.hooks.table import JITS
from kbundle.model.candidates import describe_only, differing
from kbundle.model.captured import shortage
from kbundle.model.catalog import Family
from kbundle.model.code import Variant
from kbundle.model.devices import Profile
from kbundle.model.errors import BundleError, Error, KernelMissingError
from kbundle.model.requests import Request
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target, fitting
from kbundle.model.winners import Winner
from kbundle.providers.captured.answers import Code, TunedCall, choice_of, new_residency, stats_of
from kbundle.providers.captured.options import ServeOptions
from kbundle.providers.captured.other_cards import why_no_target, why_not_replayed
from kbundle.providers.captured.winners import nearest_first
from kbundle.recording.misses import MissLog
from kbundle.runtime.launch.library import Stats
from kbundle.system.versions import installed_version


class ServedBundle:
    def __init__(self, options: ServeOptions, opened: Bundle | BundleError) -> None:
        self.options, self._opened = options, opened
        self.damage = None if isinstance(opened, Bundle) else opened
        """Once it is found, nothing more is taken from the bundle."""
        self.log = MissLog.if_wanted(opened.name) if isinstance(opened, Bundle) else None
        self.compiles = self.misses = 0
        self.flaws: set[str] = set()
        """The causes that it has given for serving nothing at all."""
        self._residency = new_residency(lambda number: self._bundle.module(number))

    def stats(self) -> Stats:
        return stats_of(self._residency, self.compiles, self.misses)

    def skips(self, kernel: str) -> bool:
        capture = self._opened.capture if isinstance(self._opened, Bundle) else None
        return bool(capture and capture.skips(kernel))

    def family(self, kernel: str) -> Family | None:
        with suppress(BundleError):
            if isinstance(self._opened, Bundle):
                return self._opened.family(kernel, "captured")
        return None

    def why_unusable(self, jit: str, device: Profile) -> Error | None:
        """Why the bundle can serve nothing at all of one JIT's on `device`."""
        if self.damage:
            return self.damage
        label, title = self._bundle.label, JITS[jit].title
        if problem := why_no_target(f"{label} has nothing", self._bundle, device):
            return problem
        found = installed_version(*JITS[jit].distributions)
        if (built := self._bundle.origin.toolchain.get(jit, found)) != found:
            return KernelMissingError(
                f"{label} was compiled by {title} {built}, and this is {title} {found}.\n",
                "Install that one, or run `kbundle ship` with this one.",
            )
        return None

    def find(self, wanted: Specialization, device: Profile) -> Variant | None:
        """The exact candidate, or else the one that assumes the most and nothing false."""
        try:
            for target in self._targets(wanted.jit, device):
                if exact := self._bundle.compiled_for(wanted, target):
                    return exact
                serving = {
                    made: variant
                    for made, variant in self._shipped(
                        wanted.kernel, str(target), wanted.definitions.digest
                    )
                    if made.serves(wanted) and not shortage(variant, device)
                }
                if serving:
                    return serving[max(serving, key=lambda made: made.assumptions)]
        except BundleError as error:
            self.damage = error
        return None

    def code(self, request: Request, found: Variant) -> Code | None:
        try:
            module = self._bundle.module(found.module)
        except BundleError as error:
            self.damage = error
            return None
        return Code(found, module, self._residency, choice_of(request, found, self._bundle))

    def known_unusable(self, wanted: Specialization, device: Profile) -> bool:
        """Whether the workloads asked for this too, and found that it cannot be compiled or run."""
        keys = {replace(wanted, target=t).code_key for t in self._targets(wanted.jit, device)}
        family = self.family(wanted.kernel)
        return bool(family and keys & family.exemptions.unusable_candidates)

    def winners(self, call: TunedCall) -> Iterator[Winner]:
        family, targets = self.family(call.key.kernel), self._targets(call.jit, call.device)
        if not (family and targets):
            return iter(())
        tuned = [target for target in targets if any(w.target == target for w in family.winners)]
        return nearest_first(family.winners, call.key, call.device, (tuned or targets)[0])

    def explain(self, wanted: Specialization, device: Profile) -> Error:
        """Names only what differs from the nearest candidate that is shipped."""
        if problem := self.why_unusable(wanted.jit, device):
            self.flaws.add(problem.cause)
            return problem
        cause, fix = self._cause_and_fix(wanted, self._targets(wanted.jit, device))
        # On another card the usual fix would not help: the workload launches it already.
        return KernelMissingError(f"{cause}\n", why_not_replayed(self._bundle, device) or fix)

    @property
    def _bundle(self) -> Bundle:
        assert isinstance(self._opened, Bundle)
        return self._opened

    def _targets(self, jit: str, device: Profile) -> list[Target]:
        capture = None if self.why_unusable(jit, device) else self._bundle.capture
        return fitting(capture.targets, device.sm) if capture else []

    def _shipped(self, *under: str) -> Iterator[tuple[Specialization, Variant]]:
        variants = self._bundle.variants(*under, tags=["specialization"])
        return ((variant.specialization, variant) for variant in variants if variant.specialization)

    def _cause_and_fix(self, wanted: Specialization, targets: list[Target]) -> tuple[str, str]:
        label, kernel, asked = self._bundle.label, wanted.kernel, wanted.candidate.params
        shipped = [made for target in targets for made, _ in self._shipped(kernel, str(target))]
        if not shipped:
            return (
                f"{label} has no {kernel} for {targets[0]}.",
                "Launch it in a workload or add it to `skip`, then run `kbundle ship`.",
            )
        nearest = min(shipped, key=lambda made: _distance(made, wanted))
        if not (names := differing(asked, nearest.candidate.params)):
            return (
                f"{label} has {kernel} from other source: the kernel, a function that it calls or "
                "a global that they read has changed.",
                "Run `kbundle ship`.",
            )
        return (
            f"{label} has no {kernel} with {describe_only(asked, names)} for {nearest.target} (the "
            f"nearest has {describe_only(nearest.candidate.params, names)}).",
            "Launch it in a workload, or give the miss log to `kbundle prune --trace`.",
        )


def _distance(made: Specialization, wanted: Specialization) -> tuple[int, bool]:
    if made.serves(wanted):
        return 0, False
    names = differing(made.candidate.params, wanted.candidate.params)
    return len(names), made.definitions.digest != wanted.definitions.digest
