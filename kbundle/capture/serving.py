"""Answers Triton's compiles and autotuners from bundles, and applies `on_miss` to the rest."""

import warnings
from collections.abc import Callable, Sequence

from kbundle.capture.decisions import position
from kbundle.capture.provider import Code, Compilation, Obstacle, Race
from kbundle.capture.shelf import Shelf, fits
from kbundle.model.captured import CapturedVariant
from kbundle.model.errors import Error, KernelMissingError
from kbundle.model.requests import CapturedRequest
from kbundle.runtime.launch.library import Stats
from kbundle.system.frames import calling_line


class Served:
    """What `serve` returns."""

    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats

    @property
    def stats(self) -> Stats:
        """As a library's, for this process. `compiles` counts what Triton compiled on a miss."""
        return self._stats()


class Server:
    """Several bundles are asked in turn. A miss counts against one that has the kernel."""

    def __init__(self, shelves: list[Shelf]) -> None:
        self._shelves = shelves
        self._warned: set[str] = set()

    def add(self, shelf: Shelf) -> Shelf:
        if known := next((other for other in self._shelves if other.order == shelf.order), None):
            return known
        self._shelves = [*(s for s in self._shelves if s.order.path != shelf.order.path), shelf]
        return shelf

    def stats(self) -> Stats:
        return self._shelves[0].stats()

    def skips(self, kernel: str) -> bool:
        skipping = (shelf.skips(kernel) for shelf in self._shelves)
        return any(skipping) and not any(shelf.has(kernel) for shelf in self._shelves)

    def code(self, compilation: Compilation) -> Code | None:
        request = compilation.request
        for shelf in self._shelves:
            if (found := shelf.find(request)) and (code := shelf.code(found)):
                if found.specialization != request.specialization:
                    self._approximated(shelf, request, found)
                return code
        if any(shelf.known_unusable(request) for shelf in self._shelves):
            # The program expects Triton's own error, which the front end gives with no assembler.
            compilation.front_end()
            return None
        shelf = self._answerable(request.kernel)
        _log(shelf, request, "miss")
        subject = shelf.order.path if shelf.useless(request.device) else request.kernel
        self._missed(shelf, request.kernel, subject, shelf.explain(request))
        return None

    def cannot_capture(self, obstacle: Obstacle) -> None:
        error = KernelMissingError(
            f"{obstacle.file}:{obstacle.line}: no bundle can have {obstacle.kernel}: "
            f"{obstacle.cause}\nAdd it to `skip`, then run `kbundle ship`."
        )
        self._missed(self._answerable(obstacle.kernel), obstacle.kernel, obstacle.kernel, error)

    def narrow(self, race: Race) -> Sequence[int]:
        """The nearest key's choice that is allowed and shipped for this call."""
        everything = range(len(race.configs))
        decisions = [d for shelf in self._shelves for d in shelf.decisions(race.key, race.device)]
        places = (position(decision.config, race.configs) for decision in decisions)
        if not decisions or decisions[0].config is None:
            return [config for config in everything if self._has(race, config)] or everything
        preferred = dict.fromkeys([*(place for place in places if place is not None), *everything])
        # Failing all that is shipped, one compile is a smaller miss than a race of them all.
        for usable in (self._has, type(race).runs):
            for config in preferred:
                if usable(race, config):
                    return [config]
        return everything

    def _has(self, race: Race, config: int) -> bool:
        if request := race.request(config):
            for shelf in self._shelves:
                if found := shelf.find(request):
                    return fits(found, race.device)
        return False

    def _answerable(self, kernel: str) -> Shelf:
        return next((shelf for shelf in self._shelves if shelf.has(kernel)), self._shelves[-1])

    def _approximated(self, shelf: Shelf, request: CapturedRequest, found: CapturedVariant) -> None:
        _log(shelf, request, "fewer assumptions")

    def _missed(self, shelf: Shelf, kernel: str, subject: str, error: Error) -> None:
        """There is one warning for each `subject`."""
        shelf.misses += 1
        if shelf.order.on_miss == "error":
            raise type(error)(*error.args)
        shelf.compiles += 1
        if subject not in self._warned:
            self._warned.add(subject)
            message = f"kbundle: Triton compiles instead. {error}"
            warnings.warn_explicit(message, RuntimeWarning, *calling_line())


def _log(shelf: Shelf, request: CapturedRequest, reason: str) -> None:
    if shelf.log:
        shelf.log.add(
            (request.device, request.specialization, request.source.digest), request, reason
        )
