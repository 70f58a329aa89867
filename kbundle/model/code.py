"""Compiled code and what the build learnt of it: modules, their functions and their variables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from kbundle.model.candidates import Candidate
from kbundle.model.records import Record
from kbundle.model.specializations import Specialization
from kbundle.model.targets import Target

Dim3 = tuple[int, int, int]
Kind = Literal[
    "pointer", "scalar", "struct", "tensormap", "shape", "stride", "scratch", "none", "untyped"
]


class _Sparse(Record):
    is_sparse = True


@dataclass(frozen=True)
class Parameter(_Sparse):
    """One slot of a kernel's parameter block.

    Pointers, scalars, structs and tensor maps each take one argument of the call. A `shape` or
    `stride` slot is filled from the pointer before it, and a `scratch` slot by the loader. A
    `none` has no bytes: the code is compiled for that argument being None. Of an `untyped`, only
    the size is known.
    """

    kind: Kind
    type: str
    """The type as the source language writes it."""
    offset: int
    size: int
    dtype: str | None = None
    """A scalar's type or a pointer's element type. None where any element will do."""
    const: bool = False
    multiple_of: int = 1
    """What the code assumes of the address or value."""
    any_strides: bool = False
    """Whether the code is given the array's strides, so that it need not be contiguous."""
    axis: int = 0
    scratch: int = 0
    """The bytes of scratch memory for each block of the grid."""

    @classmethod
    def from_json(cls, data: Any) -> "Parameter":
        return _parameter(*data.items())

    @lru_cache(maxsize=1024)  # noqa: B019
    def to_json(self) -> Any:
        return super().to_json()

    @property
    def takes_argument(self) -> bool:
        return self.kind not in ("shape", "stride", "scratch")

    @property
    def may_be_address(self) -> bool:
        return self.kind == "pointer" or (self.kind == "untyped" and self.size == 8)


@dataclass(frozen=True)
class Function(_Sparse):
    symbol: str
    parameters: tuple[Parameter, ...]
    code: str
    """A digest of the machine code."""
    code_size: int
    registers: int
    static_shared: int = 0
    local: int = 0
    """Bytes of stack for each thread: register spills, and arrays that left the registers."""
    max_threads: int | None = None
    block: Dim3 | None = None
    """The one block size that the code accepts, if it is so compiled."""
    cluster: Dim3 | None = None
    dynamic_shared: int = 0
    """The dynamic shared memory that the compiler needs, on top of the recipe's `shared`."""
    grid_scale: int = 1
    """Blocks launched along x for each one that the grid names."""
    identity: str = ""
    """For code that refers to data, a digest of both that is independent of the module's layout."""
    counts_clusters: bool = False
    """Whether its grid is in clusters, and the driver takes `block` and `cluster` from the code."""
    needs_cluster: bool = False
    """Whether it is compiled for clusters of a size that the launch must give."""
    max_cluster: int | None = None
    """The most blocks that a cluster may have."""

    @property
    def threads_that_fit(self) -> int:
        """How many of its threads an SM has registers for."""
        # An SM has four partitions of 16,384 registers, and gives them to warps in steps of 256.
        per_warp = -(-max(self.registers, 1) // 8) * 256
        return 4 * (16384 // per_warp) * 32


@dataclass(frozen=True)
class Variable(_Sparse):
    """A `__device__` or `__constant__` variable."""

    name: str
    symbol: str
    size: int
    dtype: str | None = None
    """The variable's type, which is known for scalars only."""
    constant: bool = False
    written: bool = False


@dataclass(frozen=True, eq=False)
class StoredImage:
    """Bytes that stay in their file until `bytes` asks for them: a folder may hold gigabytes."""

    size: int
    read: Callable[[], bytes]

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        return self.read()


@dataclass(frozen=True)
class Module:
    """One cubin."""

    image: bytes | StoredImage
    cuda: int
    """The major version of CUDA that compiled it, which the driver must reach."""
    variables: tuple[Variable, ...] = ()

    @property
    def stateful(self) -> bool:
        """Whether unloading it, or splitting it in two, would lose what its kernels wrote."""
        return any(variable.written for variable in self.variables)


@dataclass(frozen=True)
class Variant:
    """A candidate compiled for one target."""

    candidate: Candidate
    ordinal: int
    target: Target
    function: Function
    module: int
    kept_by: tuple[str, ...] = ()
    specialization: Specialization | None = None
    """What a JIT compiled the variant from."""
    metadata: Mapping[str, Any] | None = None
    """The JIT's own metadata for the variant, which programs may read."""


@lru_cache(maxsize=1024)
def _parameter(*items: tuple[str, Any]) -> Parameter:
    """Read a parameter through a cache, since a kernel's candidates share the same few."""
    return super(Parameter, Parameter).from_json(dict(items))
