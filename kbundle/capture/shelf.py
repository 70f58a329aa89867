"""One served bundle: finds the code for a request in it, or says why there is none."""

import importlib.metadata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from kbundle.bundle.reader import Bundle
from kbundle.bundle.replayed import recipe_entry, why_not_replayed
from kbundle.capture.decisions import nearest_first
from kbundle.capture.launching import Order
from kbundle.capture.provider import Code, new_residency, stats_of
from kbundle.model.candidates import Candidate, describe, encode
from kbundle.model.captured import CapturedVariant, Decision, TuningKey, code_key, shortage
from kbundle.model.devices import Profile
from kbundle.model.errors import (
    BundleError,
    Error,
    KernelMissingError,
)
from kbundle.model.requests import CapturedRequest
from kbundle.model.targets import fitting
from kbundle.recording.misses import MissLog
from kbundle.runtime.dispatch.errors import no_target
from kbundle.runtime.launch.library import Stats


class Shelf:
    def __init__(self, order: Order, bundle: Bundle | None, damage: Error | None = None) -> None:
        self.order, self._bundle = order, bundle
        self.damage = damage
        """Once it is found, nothing more is taken from the bundle."""
        self.log = MissLog.if_wanted(bundle.name) if bundle else None
        self.compiles = self.misses = 0
        self._residency = new_residency(lambda number: self.bundle.module(number))

    @classmethod
    def open(cls, order: Order) -> "Shelf":
        opened = order.open()
        return cls(order, opened) if isinstance(opened, Bundle) else cls(order, None, opened)

    @property
    def bundle(self) -> Bundle:
        assert self._bundle is not None
        return self._bundle

    def stats(self) -> Stats:
        return stats_of(self._residency, self.compiles, self.misses)

    def skips(self, kernel: str) -> bool:
        settings = self._bundle.captured.settings if self._bundle else None
        return bool(settings and settings.skips(kernel))

    def useless(self, device: Profile) -> Error | None:
        """Why the bundle can serve nothing at all on `device`."""
        if self.damage:
            return self.damage
        label, targets = self.bundle.label, self.bundle.captured.targets
        if not fitting(targets, device.sm):
            key = f"`devices` as {recipe_entry(device)}"
            return no_target(f"{label} has nothing", targets, device, key)
        if (built := self.bundle.origin.toolchain.get("triton")) != triton_version():
            return KernelMissingError(
                f"{label} was compiled by Triton {built}, and this is Triton {triton_version()}.\n"
                "Install that one, or run `kbundle ship` with this one."
            )
        return None

    def find(self, request: CapturedRequest) -> CapturedVariant | None:
        """The exact candidate, or else the one that assumes the most and nothing false."""
        if self.useless(request.device):
            return None
        part, wanted, source = self.bundle.captured, request.specialization, request.source.digest
        try:
            for target in fitting(part.targets, request.device.sm):
                if exact := part.variant(wanted, source, target):
                    return exact
                serving = [
                    item
                    for item in part.variants(request.kernel, target, source)
                    if item.specialization.serves(wanted) and fits(item, request.device)
                ]
                if serving:
                    return max(serving, key=lambda item: item.specialization.assumptions)
        except BundleError as error:
            self.damage = error
        return None

    def code(self, found: CapturedVariant) -> Code | None:
        try:
            module = self.bundle.module(found.variant.module)
        except BundleError as error:
            self.damage = error
            return None
        return Code(found.variant, found.specialization, found.metadata, module, self._residency)

    def known_unusable(self, request: CapturedRequest) -> bool:
        """Whether the workloads asked for this too, and found that it cannot be compiled or run."""
        with suppress(BundleError):
            if not self.useless(request.device):
                kernel = self.bundle.captured.kernel(request.kernel)
                targets = fitting(self.bundle.captured.targets, request.device.sm)
                keys = {code_key(request.specialization, request.source.digest, t) for t in targets}
                return bool(kernel and keys & kernel.unusable)
        return False

    def decisions(self, key: TuningKey, device: Profile) -> Iterator[Decision]:
        with suppress(BundleError):
            if not self.useless(device) and (kernel := self.bundle.captured.kernel(key.kernel)):
                target = fitting(self.bundle.captured.targets, device.sm)[0]
                return nearest_first(kernel.decisions, key, device, target)
        return iter(())

    def has(self, kernel: str) -> bool:
        with suppress(BundleError):
            return bool(self._bundle and self._bundle.captured.kernel(kernel))
        return False

    def explain(self, request: CapturedRequest) -> Error:
        """Names only what differs from the nearest candidate that is shipped."""
        if useless := self.useless(request.device):
            return useless
        cause, fix = self._cause_and_fix(request)
        # On another card the usual fix would not help: the workload launches it already.
        with suppress(BundleError):
            fix = why_not_replayed(self.bundle, request.device) or fix
        return KernelMissingError(f"{cause}\n{fix}")

    def _cause_and_fix(self, request: CapturedRequest) -> tuple[str, str]:
        label, kernel, wanted = self.bundle.label, request.kernel, request.specialization.candidate
        targets = fitting(self.bundle.captured.targets, request.device.sm)
        shipped = [item for t in targets for item in self.bundle.captured.variants(kernel, t)]
        if not shipped:
            return (
                f"{label} has no {kernel} for {targets[0]}.",
                "Launch it in a workload or add it to `skip`, then run `kbundle ship`.",
            )
        nearest = min(shipped, key=lambda item: _distance(item, request))
        if not (names := differences(nearest.variant.candidate, wanted)):
            return (
                f"{label} has {kernel} from other source: the kernel, a function that it calls or "
                "a global that they read has changed.",
                "Run `kbundle ship`.",
            )
        return (
            f"{label} has no {kernel} with {spelled(wanted, names)} for {targets[0]} (the nearest "
            f"has {spelled(nearest.variant.candidate, names)}).",
            "Launch it in a workload, or give the miss log to `kbundle prune --trace`.",
        )


def fits(item: CapturedVariant, device: Profile) -> bool:
    return shortage(item.variant.function, item.metadata, device) is None


def differences(one: Candidate, other: Candidate) -> list[str]:
    a, b = ({name: encode(v) for name, v in item.params.items()} for item in (one, other))
    return [name for name in {**b, **a} if a.get(name) != b.get(name)]


def spelled(candidate: Candidate, names: list[str]) -> str:
    return describe({name: candidate.params.get(name, "default") for name in names})


def _distance(item: CapturedVariant, request: CapturedRequest) -> tuple[int, bool]:
    if item.specialization.serves(request.specialization):
        return 0, False
    names = differences(item.variant.candidate, request.specialization.candidate)
    return len(names), item.source != request.source.digest


@cache
def triton_version() -> str:
    # PyTorch's nightly builds have brought it under the second name.
    for distribution in ("triton", "pytorch-triton"):
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(distribution)
    return "of no known version"
