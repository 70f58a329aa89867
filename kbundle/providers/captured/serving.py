"""Answers the JITs' compiles and autotuners from bundles, and applies `on_miss` to the rest."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from kbundle.hooks.table import JITS
from kbundle.model.builds import Build
from kbundle.model.captured import shortage
from kbundle.model.code import Variant
from kbundle.model.devices import Profile
from kbundle.model.errors import Error, KernelMissingError
from kbundle.model.requests import Request
from kbundle.model.specializations import Specialization
from kbundle.model.winners import Decision
from kbundle.providers.captured.answers import (
    CaptureProblem,
    Code,
    Compilation,
    Mode,
    Narrowed,
    Question,
    TunedCall,
)
from kbundle.providers.captured.served_bundle import ServedBundle
from kbundle.providers.captured.winners import decision_among, position
from kbundle.runtime.devices.current import current_device
from kbundle.runtime.dispatch.choice import Choice
from kbundle.runtime.launch.library import Stats
from kbundle.runtime.launch.uses import note_use
from kbundle.system.frames import warn

_MOST_CAUSES = 10
"""How many reasons for tracing get a warning. `check` lists them all."""
_COMPILES = "compiles instead"


class Served:
    """What `serve` returns."""

    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats

    @property
    def stats(self) -> Stats:
        """The counters of this process. `compiles` counts what a JIT compiled on a miss."""
        return self._stats()


class Server:
    """Serves from several bundles in turn. A miss counts against a bundle that has the kernel."""

    def __init__(self, bundles: list[ServedBundle]) -> None:
        self._bundles = bundles
        self._skipped: dict[str, bool] = {}
        self._warned: set[object] = set()
        self._causes: set[str] = set()
        self._lacking: set[str] = set()
        self._other_sizes: dict[str, Mapping[str, tuple[int, int]]] = {}

    def add(self, bundle: ServedBundle) -> ServedBundle:
        if known := next((old for old in self._bundles if old.options == bundle.options), None):
            return known
        others = (old for old in self._bundles if old.options.path != bundle.options.path)
        self._bundles, self._skipped = [*others, bundle], {}
        return bundle

    def stats(self) -> Stats:
        return self._bundles[0].stats()

    def may_serve(self, prefix: str) -> bool:
        """Whether any bundle may cover a kernel whose name starts with `prefix`."""
        return any(bundle.options.may_cover(prefix) for bundle in self._bundles)

    @property
    def mode(self) -> Mode:
        return max((bundle.mode for bundle in self._bundles), default=Mode.OFF)

    @property
    def decided(self) -> str:
        return "".join(bundle.decided for bundle in self._bundles)

    def skips(self, kernel: str) -> bool:
        if (skipped := self._skipped.get(kernel)) is None:
            bundles = self._covering(kernel)
            skipping = not bundles or any(bundle.skips(kernel) for bundle in bundles)
            skipped = self._skipped[kernel] = skipping and not any(
                b.family(kernel) for b in bundles
            )
        return skipped

    def can_wait(self, compilation: Compilation) -> bool:
        wanted = compilation.wanted
        return any(bundle.was_never_launched(wanted) for bundle in self._covering(wanted.kernel))

    def get(self, build: Build) -> Sequence[Build]:
        asked = replace(build, device=current_device().profile)
        return [found for bundle in self._of_tool(build.tool) for found in bundle.builds(asked)]

    def put(self, build: Build) -> None:
        """Warn that a JIT traced what a bundle was expected to hold, once for each cause."""
        if not (bundles := [b for b in self._of_tool(build.tool) if b.expects_host_code]):
            return
        asked = replace(build, device=current_device().profile)
        bundle = next((b for b in bundles if b.has_build(build)), bundles[-1])
        if (cause := bundle.why_traced(asked)) not in self._causes:
            self._causes.add(cause)
            if len(self._causes) <= _MOST_CAUSES:
                warn("graph-traced", f"{build.name} is traced afresh, since {cause}.")

    def shipped(self, build: Build) -> Build | None:
        bundles = self._covering(build.name)
        if found := next(filter(None, (bundle.prebuilt(build) for bundle in bundles)), None):
            return found
        for bundle in bundles:
            if problem := bundle.why_withheld(build):
                self._missed_prebuilt(bundle, build, problem)
        return None

    def took(self, build: Build, what: str) -> None:
        """Count a miss, unless it is a library that the recipe left out, as `ship` reported."""
        bundles = self._covering(build.name) or self._bundles
        if not (build.needs_consent and self.mode is Mode.OFF):
            bundle = next((b for b in bundles if b.has_build(build)), bundles[-1])
            self._missed_prebuilt(bundle, build, bundle.why_no_prebuilt(build, what))

    def code(self, compilation: Compilation) -> Code | None:
        wanted, device, objection = compilation.wanted, compilation.device, None
        request = Request.of(wanted, device)
        for bundle, found in self._finds(wanted, device):
            objection = compilation.objection(found)
            if not objection and (code := bundle.code(request, found)):
                assert code.choice is not None
                sizes = self._other_sizes.get(wanted.kernel)
                choice = self._as_inexact(code.choice, sizes) if sizes else code.choice
                if bundle.log:
                    bundle.log.chose(choice)
                note_use(choice, 0)
                return replace(code, choice=choice)
        if self._known_unusable(wanted, device):
            # The program expects the JIT's own error, which its front end gives with no assembler.
            compilation.front_end()
        else:
            self._miss(wanted, device, objection)
        return None

    def cannot_capture(self, jit: str, problem: CaptureProblem) -> None:
        kernel, place = problem.kernel, f"{problem.file}:{problem.line}"
        if problem.tolerated and not any(b.has_other_version(jit) for b in self._bundles):
            return
        error = KernelMissingError(
            f"{place}: no bundle can have {kernel}: {problem.cause}\n",
            "Add it to `skip`, then run `kbundle ship`.",
        )
        self._missed(self._bundle_to_blame(kernel), jit, kernel, error)

    def narrow(self, call: TunedCall) -> Narrowed:
        return Narrowed(self._to_benchmark(call))

    def lacks(self, jit: str, kernel: str, device: Profile) -> bool:
        has = (b.family(kernel) and not b.why_unusable(jit, device) for b in self._covering(kernel))
        return self._bundle_to_blame(kernel).options.on_miss == "compile" and not any(has)

    def likely_device(self, sm: int) -> Profile | None:
        return next(filter(None, (bundle.device_of(sm) for bundle in self._bundles)), None)

    def expect(self, call: TunedCall) -> None:
        """There is nothing to compile."""

    def decide(self, question: Question, timed: Decision | None = None) -> Decision | None:
        """Return the shipped decision. The JIT times any other, unless a miss is an error."""
        bundles = self._covering(kernel := question.key.kernel)
        families = filter(None, (bundle.family(kernel) for bundle in bundles))
        if found := decision_among((w for family in families for w in family.winners), question):
            return Decision(found.config or {}, found.timings or {})
        is_strict = any(bundle.options.on_miss == "error" for bundle in bundles)
        return Decision(question.default) if is_strict else None

    def shipped_hints(self, build: Build) -> Sequence[Build]:
        return [found for bundle in self._of_tool(build.tool) for found in bundle.hints(build)]

    def keep_hints(self, build: Build) -> None:
        """Production records nothing."""

    def made_for_other_sizes(self, kernel: str, sizes: Mapping[str, tuple[int, int]]) -> None:
        self._other_sizes[kernel] = sizes

    def saw_graph(self, describe: Callable[[], object]) -> None:
        """Production records nothing."""

    def _as_inexact(self, choice: Choice, sizes: Mapping[str, tuple[int, int]]) -> Choice:
        return replace(choice, exact=False)

    def _of_tool(self, tool: str) -> list[ServedBundle]:
        return [bundle for bundle in self._bundles if bundle.options.may_cover(JITS[tool].prefix)]

    def _to_benchmark(self, call: TunedCall) -> Sequence[int]:
        """Choose the configs to benchmark: the nearest key's winner that this call can use."""
        everything = range(len(call.configs))
        winners = [w for bundle in self._covering(call.key.kernel) for w in bundle.winners(call)]
        places = (position(winner.config, call.configs) for winner in winners)
        if not winners or winners[0].config is None:
            return [config for config in everything if self._has(call, config)] or everything
        preferred = dict.fromkeys([*(place for place in places if place is not None), *everything])
        # If no config is shipped, compiling one is a smaller miss than racing them all.
        for usable in (self._has, type(call).runs):
            for config in preferred:
                if usable(call, config):
                    return [config]
        return everything

    def _has(self, call: TunedCall, config: int) -> bool:
        finds = self._finds(wanted, call.device) if (wanted := call.wanted(config)) else ()
        return next((not shortage(found, call.device) for _, found in finds), False)

    def _covering(self, kernel: str) -> list[ServedBundle]:
        return [bundle for bundle in self._bundles if bundle.options.covers(kernel)]

    def _finds(
        self, wanted: Specialization, device: Profile
    ) -> Iterator[tuple[ServedBundle, Variant]]:
        for bundle in self._covering(wanted.kernel):
            if found := bundle.find(bundle.as_shipped(wanted), device):
                yield bundle, found

    def _known_unusable(self, wanted: Specialization, device: Profile) -> bool:
        bundles = self._covering(wanted.kernel)
        return any(bundle.known_unusable(bundle.as_shipped(wanted), device) for bundle in bundles)

    def _miss(self, wanted: Specialization, device: Profile, objection: str | None = None) -> None:
        bundle = self._bundle_to_blame(wanted.kernel)
        error = bundle.explain(bundle.as_shipped(wanted), device, objection)
        # What a shortcut asks for has only the digest of its definitions.
        if bundle.log and wanted.definitions.payload:
            bundle.log.missed(Request.of(wanted, device), error)
        self._missed(bundle, wanted.jit, wanted.kernel, error)

    def _bundle_to_blame(self, kernel: str) -> ServedBundle:
        bundles = self._covering(kernel) or self._bundles
        return next((bundle for bundle in bundles if bundle.family(kernel)), bundles[-1])

    def _missed_prebuilt(self, bundle: ServedBundle, build: Build, error: Error) -> None:
        """Count a missing prebuilt file once, although a JIT asks again after a download."""
        if build.key not in self._lacking:
            self._missed(bundle, build.tool, build.name, error, "looks elsewhere")
            self._lacking.add(build.key)

    def _missed(
        self, bundle: ServedBundle, jit: str, kernel: str, error: Error, instead: str = _COMPILES
    ) -> None:
        """Apply `on_miss`. It warns once for each kernel, or once if the bundle can serve none."""
        bundle.misses += 1
        if bundle.options.on_miss == "error":
            raise copy.copy(error)
        bundle.compiles += instead == _COMPILES
        subject = error.cause if error.cause in bundle.flaws else kernel
        if subject not in self._warned:
            self._warned.add(subject)
            message = f"{JITS[jit].title} {instead}. {error}"
            if instead == _COMPILES:
                warn("kernel-compiled", message)
            else:
                warn("prebuilt-missing", message)
