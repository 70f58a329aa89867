"""A launch's shape, and whether a function can be launched in that shape on a device."""

import math
import operator
from dataclasses import dataclass
from typing import Any

from kbundle.model.code import Dim3, Function
from kbundle.model.devices import Profile
from kbundle.model.errors import ArgumentError
from kbundle.model.expressions import Expression, Values
from kbundle.model.requests import Request
from kbundle.model.rules import Rules

DEFAULT_SHARED = 48 * 1024
PORTABLE_CLUSTER = 8
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_BLOCKS_PER_SM = 32
_ONE = (1, 1, 1)


@dataclass(frozen=True)
class Geometry:
    grid: Dim3
    block: Dim3
    shared: int = 0
    cluster: Dim3 | None = None
    cooperative: bool = False
    dependent: bool = False
    unspecified: tuple[str, ...] = ()
    """Which of `grid` and `block` nobody gave. That will do for choosing, but not for launching."""

    @classmethod
    def of(cls, rules: Rules, request: Request, values: Values, function: Function) -> "Geometry":
        grid = request.grid or _evaluate(rules.grid, values)
        block = request.block or _evaluate(rules.block, values) or function.block
        shared = request.shared
        if shared is None:
            shared = _extent(rules.shared, values) if rules.shared else 0
        cluster = _evaluate(rules.cluster, values) or function.cluster
        x, y, z = grid or cluster or _ONE
        return cls(
            grid=(x * function.grid_scale, y, z),
            block=block or _ONE,
            shared=shared + function.dynamic_shared,
            cluster=None if cluster == _ONE else cluster,
            cooperative=rules.cooperative,
            dependent=rules.dependent_launch,
            unspecified=("grid",) * (grid is None) + ("block",) * (block is None),
        )

    @property
    def empty(self) -> bool:
        return 0 in self.grid

    def refusal(self, function: Function, device: Profile) -> str | None:
        """Why the driver would refuse this launch, or None."""
        if self.empty:
            return None
        threads, shared = math.prod(self.block), self.shared + function.static_shared
        if not 0 < threads <= _MAX_THREADS or _exceeds(self.block, _MAX_BLOCK):
            return f"a block of {self.block} is outside 1 to {_MAX_THREADS} threads in {_MAX_BLOCK}"
        if function.block and self.block != function.block:
            return f"it is compiled for a block of {function.block}, not {self.block}"
        if function.max_threads and threads > function.max_threads:
            return f"{threads} threads exceed its launch bound of {function.max_threads}"
        if threads > (most := _threads_per_register_file(function)):
            return f"{function.registers} registers allow {most} threads a block, not {threads}"
        if shared > device.max_shared:
            return f"it needs {shared} bytes of shared memory and there are {device.max_shared}"
        if _exceeds(self.grid, _MAX_GRID):
            return f"a grid of {self.grid} exceeds {_MAX_GRID}"
        if self.cooperative and math.prod(self.grid) > (most := self._resident(function, device)):
            return f"at most {most} of its blocks can cooperate, not {math.prod(self.grid)}"
        return self._cluster_refusal(function, device)

    def _cluster_refusal(self, function: Function, device: Profile) -> str | None:
        if function.cluster and function.cluster != (self.cluster or _ONE):
            return f"it is compiled for clusters of {function.cluster}, not {self.cluster or _ONE}"
        if self.cluster is None:
            return None
        if device.sm < 90:
            return "clusters need capability 9.0 or later"
        most = 2 * PORTABLE_CLUSTER if device.sm < 110 else PORTABLE_CLUSTER
        if not 0 < math.prod(self.cluster) <= most:
            return f"a cluster of {self.cluster} is outside 1 to {most} blocks"
        if any(map(operator.mod, self.grid, self.cluster)):
            return f"clusters of {self.cluster} do not divide a grid of {self.grid}"
        return None

    def _resident(self, function: Function, device: Profile) -> int:
        """An upper bound on the blocks that the device holds at once."""
        threads = -(-math.prod(self.block) // 32) * 32
        reserved = 1024 if device.sm >= 80 else 0
        shared = max(self.shared + function.static_shared + reserved, 1)
        return device.sm_count * min(
            _MAX_BLOCKS_PER_SM,
            min(device.threads_per_sm, _threads_per_register_file(function)) // threads,
            (device.max_shared + reserved) // shared,
        )


def dimensions(name: str, given: Any) -> Dim3 | None:
    """The `grid=` or `block=` of a call, as three extents."""
    if given is None:
        return None
    extents = list(given) if isinstance(given, tuple | list) else [given]
    if not 1 <= len(extents) <= 3:
        raise ArgumentError(f"{name}={given!r}: give one to three dimensions.")
    x, y, z = (amount(name, extent) for extent in [*extents, 1, 1][:3])
    return x, y, z


def amount(name: str, given: Any) -> int:
    if not hasattr(given, "__index__") or operator.index(given) < 0:
        raise ArgumentError(f"{name}: expected a whole number, 0 or more, but got {given!r}.")
    return operator.index(given)


def _evaluate(expressions: tuple[Expression, ...], values: Values) -> Dim3 | None:
    if not expressions:
        return None
    x, y, z = [*(_extent(expression, values) for expression in expressions), 1, 1][:3]
    return x, y, z


def _extent(expression: Expression, values: Values) -> int:
    value = expression(values)
    if not isinstance(value, int | float) or value < 0 or value % 1 != 0:
        raise expression.failure(values, f"must be a whole number, 0 or more, but is {value!r}")
    return int(value)


def _exceeds(extents: Dim3, limits: Dim3) -> bool:
    return any(map(operator.gt, extents, limits))


def _threads_per_register_file(function: Function) -> int:
    # An SM has four partitions of 16,384 registers, and gives them to warps in steps of 256.
    per_warp = -(-max(function.registers, 1) // 8) * 256
    return 4 * (16384 // per_warp) * 32
