"""Answers the JITs' compiles and autotuners from bundles, and applies `on_miss` to the rest."""

import copy
import warnings
from collections.abc import Callable, Sequence

from kbundle.hooks.table import JITS
from kbundle.model.captured import shortage
from kbundle.model.errors import Error, KernelMissingError
from kbundle.model.requests import Request
from kbundle.providers.captured.answers import Code, Compilation, Obstacle, TunedCall
from kbundle.providers.captured.served_bundle import ServedBundle
from kbundle.providers.captured.winners import position
from kbundle.runtime.launch.library import Stats
from kbundle.runtime.launch.uses import note_use
from kbundle.system.frames import calling_line


class Served:
    """What `serve` returns."""

    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats

    @property
    def stats(self) -> Stats:
        """As a library's, for this process. `compiles` counts what a JIT compiled on a miss."""
        return self._stats()


class Server:
    """Several bundles are asked in turn. A miss counts against one that has the kernel."""

    def __init__(self, bundles: list[ServedBundle]) -> None:
        self._bundles = bundles
        self._warned: set[object] = set()

    def add(self, bundle: ServedBundle) -> ServedBundle:
        if known := next((old for old in self._bundles if old.options == bundle.options), None):
            return known
        others = (old for old in self._bundles if old.options.path != bundle.options.path)
        self._bundles = [*others, bundle]
        return bundle

    def stats(self) -> Stats:
        return self._bundles[0].stats()

    def skips(self, kernel: str) -> bool:
        skipping = (bundle.skips(kernel) for bundle in self._bundles)
        return any(skipping) and not any(bundle.family(kernel) for bundle in self._bundles)

    def code(self, compilation: Compilation) -> Code | None:
        wanted, device = compilation.wanted, compilation.device
        request = Request.of(wanted, device)
        for bundle in self._bundles:
            if (found := bundle.find(wanted, device)) and (code := bundle.code(request, found)):
                assert code.choice is not None
                if bundle.log:
                    bundle.log.chose(code.choice)
                note_use(code.choice, 0)
                return code
        if any(bundle.known_unusable(wanted, device) for bundle in self._bundles):
            # The program expects the JIT's own error, which its front end gives with no assembler.
            compilation.front_end()
            return None
        bundle = self._bundle_to_blame(wanted.kernel)
        error = bundle.explain(wanted, device)
        if bundle.log:
            bundle.log.missed(request, error)
        self._missed(bundle, wanted.jit, wanted.kernel, error)
        return None

    def cannot_capture(self, jit: str, obstacle: Obstacle) -> None:
        kernel, place = obstacle.kernel, f"{obstacle.file}:{obstacle.line}"
        error = KernelMissingError(
            f"{place}: no bundle can have {kernel}: {obstacle.cause}\n",
            "Add it to `skip`, then run `kbundle ship`.",
        )
        self._missed(self._bundle_to_blame(kernel), jit, kernel, error)

    def narrow(self, call: TunedCall) -> Sequence[int]:
        """The nearest key's choice that is allowed and shipped for this call."""
        everything = range(len(call.configs))
        winners = [winner for bundle in self._bundles for winner in bundle.winners(call)]
        places = (position(winner.config, call.configs) for winner in winners)
        if not winners or winners[0].config is None:
            return [config for config in everything if self._has(call, config)] or everything
        preferred = dict.fromkeys([*(place for place in places if place is not None), *everything])
        # Failing all that is shipped, one compile is a smaller miss than a race of them all.
        for usable in (self._has, type(call).runs):
            for config in preferred:
                if usable(call, config):
                    return [config]
        return everything

    def _has(self, call: TunedCall, config: int) -> bool:
        if wanted := call.wanted(config):
            for bundle in self._bundles:
                if found := bundle.find(wanted, call.device):
                    return not shortage(found, call.device)
        return False

    def _bundle_to_blame(self, kernel: str) -> ServedBundle:
        return next((one for one in self._bundles if one.family(kernel)), self._bundles[-1])

    def _missed(self, bundle: ServedBundle, jit: str, kernel: str, error: Error) -> None:
        """There is one warning for each kernel, or for a bundle that can serve none of a JIT's."""
        bundle.misses += 1
        if bundle.options.on_miss == "error":
            raise copy.copy(error)
        bundle.compiles += 1
        subject = error.cause if error.cause in bundle.flaws else kernel
        if subject not in self._warned:
            self._warned.add(subject)
            message = f"kbundle: {JITS[jit].title} compiles instead. {error}"
            warnings.warn_explicit(message, RuntimeWarning, *calling_line())
