"""Compiles for a running workload on every core, and what it is about to need ahead of time."""

import itertools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from kbundle.compiler.pool import Pool
from kbundle.model.devices import Profile
from kbundle.model.specializations import Specialization
from kbundle.providers.captured.jobs import Compiled, compile_for

NOW, SOON, PERHAPS = range(3)
"""How urgent a compile is. One that has not begun when the process ends is left to the build."""
_Call = tuple[Specialization, Profile]


class Compiler:
    def __init__(self, workers: int, on_compile: Callable[[Compiled], None]) -> None:
        self._pool, self._on_compile = Pool(workers), on_compile
        weakref.finalize(self, self._pool.close)
        self._waiting: queue.PriorityQueue[tuple[int, int, _Call]] = queue.PriorityQueue()
        self._results: dict[_Call, Future[Compiled]] = {}
        self._begun: dict[_Call, int] = {}
        self._order = itertools.count()
        for _ in range(workers):
            threading.Thread(target=self._work, name="kbundle", daemon=True).start()

    def submit(self, wanted: Specialization, device: Profile, urgency: int) -> Future[Compiled]:
        """Each is compiled once, however often it is asked for."""
        future = self._results.setdefault(call := (wanted, device), Future())
        if call not in self._begun:
            self._waiting.put((urgency, next(self._order), call))
        return future

    def _work(self) -> None:
        while True:
            _, number, call = self._waiting.get()
            if self._begun.setdefault(call, number) != number:
                continue
            try:
                (result,) = compile_for([call], self._pool)
                if not result.cached:
                    self._on_compile(result)
                self._results[call].set_result(result)
            except Exception as error:
                self._results[call].set_exception(error)
