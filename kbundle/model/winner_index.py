"""Finds the winners whose buckets are nearest to a call's."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kbundle.model.candidates import Bucket, Value, bucket_order


class WinnerIndex:
    """Winners in the order in which a call tries them: the nearest bucket first.

    The distance between buckets is how many of their values have no ratio (text, or zero against
    non-zero), and then the product of the others' ratios. A tie goes to the larger bucket.

    Buckets form a tree with a level for each value. Descending never shortens a distance, so a
    best-first search finds the nearest after a few steps, however many there are.
    """

    def __init__(self, table: Mapping[Bucket, int]) -> None:
        larger_first = sorted(table, key=bucket_order, reverse=True)
        self._root = _Branch([(rank, b, table[b]) for rank, b in enumerate(larger_first)], 0)

    def nearest_first(self, bucket: Bucket) -> Iterator[int]:
        """Yield each winner's ordinal once, starting with the bucket nearest to this one."""
        left = set(self._root.ordinals)
        queue: list[_Step] = [(0, 1, 0, 0, 1, 1, self._root, _NO_SIBLINGS)]
        serial = itertools.count(1)

        def offer(siblings: Iterator[_Path]) -> None:
            for unlike, larger, smaller, branch in siblings:
                if not left.isdisjoint(branch.ordinals):
                    # One division at the end keeps equal products equal, as logarithms would not.
                    order = unlike, larger / smaller, branch.rank, next(serial)
                    heapq.heappush(queue, (*order, larger, smaller, branch, siblings))
                    return

        while left and queue:
            unlike, _, _, _, larger, smaller, branch, siblings = heapq.heappop(queue)
            if branch.depth < len(bucket):
                for run in branch.runs(bucket[branch.depth], unlike, larger, smaller):
                    offer(run)
            else:
                yield from branch.ordinals & left
                left -= branch.ordinals
            offer(siblings)


_Path = tuple[int, float, float, "_Branch"]
"""The distance to a branch (values with no ratio, numerator, denominator), and the branch."""
_Step = tuple[int, float, int, int, float, float, "_Branch", Iterator[_Path]]
_NO_SIBLINGS: Iterator[_Path] = iter(())


class _Branch:
    """The winners whose buckets start alike."""

    def __init__(self, winners: Sequence[tuple[int, Bucket, int]], depth: int) -> None:
        self.depth = depth
        self.rank = winners[0][0] if winners else 0
        """The rank of the branch's largest bucket."""
        self.ordinals = frozenset(ordinal for _, _, ordinal in winners)
        groups: dict[Value, list[tuple[int, Bucket, int]]] = {}
        for winner in winners:
            if depth < len(bucket := winner[1]):
                groups.setdefault(bucket[depth], []).append(winner)
        self._children = {value: _Branch(group, depth + 1) for value, group in groups.items()}
        self._numbers = {
            sign: sorted((value for value in groups if _sign(value) == sign), key=abs)  # type: ignore[arg-type]
            for sign in (-1, 1)
        }

    def runs(self, value: Any, unlike: int, larger: float, smaller: float) -> list[Iterator[_Path]]:
        """The children, in a few sequences that each lead away from `value`."""
        children, sign = self._children, _sign(value)
        others = (
            (unlike + 1, larger, smaller, child)
            for other, child in children.items()
            if (_sign(other) != sign if sign else other != value)
        )
        if not sign:
            same = [(unlike, larger, smaller, children[value])] if value in children else []
            return [iter(same), others]
        numbers: list[Any] = self._numbers[sign]
        size = abs(value)
        split = bisect.bisect_left(numbers, size, key=abs)
        above = (
            (unlike, larger * abs(other), smaller * size, children[other])
            for other in map(numbers.__getitem__, range(split, len(numbers)))
        )
        below = (
            (unlike, larger * size, smaller * abs(other), children[other])
            for other in map(numbers.__getitem__, reversed(range(split)))
        )
        return [above, below, others] if len(numbers) < len(children) else [above, below]


def _sign(value: Value) -> int:
    """Return a value's sign, or 0 if it has no ratio to any other value."""
    return (
        0 if isinstance(value, str) or value in (-math.inf, math.inf) else (value > 0) - (value < 0)
    )
