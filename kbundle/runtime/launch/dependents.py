"""Tracks which memos may hold a resolver's answers, so that a change clears only those memos."""

import weakref
from collections.abc import Collection
from typing import Protocol

from kbundle.system.locks import Lock


class Dependent(Protocol):
    def clear(self) -> None: ...


class Dependents:
    def __init__(self) -> None:
        self._by_kernel: dict[str, weakref.WeakSet[Dependent]] = {}
        self._lock = Lock()

    def add(self, kernel: str, memo: Dependent) -> None:
        with self._lock:
            self._by_kernel.setdefault(kernel, weakref.WeakSet()).add(memo)

    def clear(self, kernels: Collection[str]) -> None:
        with self._lock:
            memos = [memo for kernel in kernels for memo in self._by_kernel.get(kernel, ())]
        for memo in memos:
            memo.clear()
