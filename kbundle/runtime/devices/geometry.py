"""Describes a launch's geometry, and checks it against a function's and a device's limits."""

import math
import operator
from typing import NamedTuple

from kbundle.model.code import Dim3, Function
from kbundle.model.devices import Profile
from kbundle.model.occupancy import blocks_per_sm

DEFAULT_SHARED = 48 * 1024
PORTABLE_CLUSTER = 8
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
ONE = (1, 1, 1)


class Geometry(NamedTuple):
    grid: Dim3
    block: Dim3
    shared: int = 0
    cluster: Dim3 | None = None
    cooperative: bool = False
    dependent: bool = False
    spread: bool = False
    """Whether the driver is asked to spread each cluster over the SMs, as Triton asks it to."""
    unspecified: tuple[str, ...] = ()
    """Which of `grid` and `block` neither the recipe nor the call gave.

    A candidate can be chosen without them, but not launched.
    """
    counts_clusters: bool = False
    """Whether `grid` is in clusters. The driver is then told neither `block` nor `cluster`."""

    @property
    def empty(self) -> bool:
        return 0 in self.grid

    def refusal(self, function: Function, device: Profile) -> str | None:
        """Return why the driver would refuse this launch, or None."""
        if self.empty:
            return None
        return (
            self._block_refusal(function, device)
            or self._cluster_refusal(function, device)
            or self.grid_refusal(function, device)
        )

    def grid_refusal(self, function: Function, device: Profile) -> str | None:
        """Run only those checks of `refusal` that depend on the grid."""
        x, y, z = self.grid
        if cluster := self.cluster:
            if self.counts_clusters:
                x, y, z = map(operator.mul, self.grid, cluster)
            elif any(map(operator.mod, self.grid, cluster)):
                return f"clusters of {cluster} do not divide a grid of {self.grid}"
        if x > _MAX_GRID[0] or y > _MAX_GRID[1] or z > _MAX_GRID[2]:
            return f"a grid of {(x, y, z)} exceeds {_MAX_GRID}"
        if self.cooperative and x * y * z > (most := self._resident(function, device)):
            return f"at most {most} of its blocks can cooperate, not {x * y * z}"
        return None

    def _block_refusal(self, function: Function, device: Profile) -> str | None:
        threads, shared = math.prod(self.block), self.shared + function.static_shared
        if not 0 < threads <= _MAX_THREADS or any(map(operator.gt, self.block, _MAX_BLOCK)):
            return f"a block of {self.block} is outside 1 to {_MAX_THREADS} threads in {_MAX_BLOCK}"
        if function.block and self.block != function.block:
            return f"it is compiled for a block of {function.block}, not {self.block}"
        if function.max_threads and threads > function.max_threads:
            return f"{threads} threads exceed its launch bound of {function.max_threads}"
        if threads > (most := function.threads_that_fit):
            return f"{function.registers} registers allow {most} threads a block, not {threads}"
        if shared > device.max_shared:
            return f"it needs {shared} bytes of shared memory and there are {device.max_shared}"
        return None

    def _cluster_refusal(self, function: Function, device: Profile) -> str | None:
        if function.cluster and function.cluster != (self.cluster or ONE):
            return f"it is compiled for clusters of {function.cluster}, not {self.cluster or ONE}"
        if self.cluster is None:
            unsized = "it is compiled for clusters, and the recipe gives no `cluster`"
            return unsized if function.needs_cluster else None
        if device.sm < 90:
            return "clusters need capability 9.0 or later"
        most = 2 * PORTABLE_CLUSTER if device.sm < 110 else PORTABLE_CLUSTER
        if not 0 < (blocks := math.prod(self.cluster)) <= most:
            return f"a cluster of {self.cluster} is outside 1 to {most} blocks"
        if function.max_cluster and blocks > function.max_cluster:
            return f"{blocks} blocks a cluster exceed its launch bound of {function.max_cluster}"
        return None

    def _resident(self, function: Function, device: Profile) -> int:
        """Return how many blocks the device can hold at once. With clusters, fewer may fit."""
        threads = math.prod(self.block)
        each = blocks_per_sm(device.sm, device.max_shared, function, threads, self.shared)
        return device.sm_count * each
