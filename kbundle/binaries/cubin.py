"""Reads what a cubin says of its kernels: parameter layout, resources and launch bounds."""

import hashlib
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kbundle.binaries.elf import Elf, Section, Symbol
from kbundle.model.code import Dim3, Function, Parameter
from kbundle.model.errors import CompileError, shortened
from kbundle.model.targets import Target

_OBJECT, _FUNCTION, _ENTRY = 1, 2, 0x10
_MAX_THREADS, _REQUIRED_THREADS, _CLUSTER = 0x05, 0x10, 0x3D
_EXPLICIT_CLUSTER, _MAX_CLUSTER, _BLOCKS_ARE_CLUSTERS = 0x3E, 0x3F, 0x5B
_PARAMETER, _LARGE_PARAMETER = 0x17, 0x45
_FRAME, _STACK, _REGISTERS = 0x11, 0x12, 0x2F
_RESERVED_SHARED = 1024
_SPECIFIC = 0x09
_TILE_LAUNCH = "___NV_TILE_LAUNCH_META_DATA___"
_CONSTANTS, _INITIALIZED = ".nv.constant3", ".nv.global.init"
_VARIABLES = (_CONSTANTS, _INITIALIZED, ".nv.global")


@dataclass(frozen=True)
class ParameterSlot:
    """Where one parameter lies in a kernel's parameter block."""

    offset: int
    size: int


class CubinError(CompileError):
    def __init__(self, flaw: str, fix: str) -> None:
        super().__init__(f"The compiler's output is not a valid cubin: {flaw}.", fix)
        self.flaw = flaw

    def __reduce__(self) -> tuple[type[CompileError], tuple[str, str]]:
        return CompileError, (self.cause, self.fix)


class Cubin:
    def __init__(self, image: bytes) -> None:
        try:
            self._elf = Elf(image)
            self._symbols = list(self._elf.symbols())
            self._kernels = _kernels(self._symbols)
            self._usage = {
                (attribute, struct.unpack("<II", payload)[0]): struct.unpack("<II", payload)[1]
                for attribute, payload in self._records(".nv.info")
                if attribute in (_FRAME, _STACK, _REGISTERS)
            }
            self._attributes = {
                name: _decode(self._records(f".nv.info.{name}")) for name in self._kernels
            }
            self.target, self.cuda = self._origin()
            """The cubin's target, and the major version of the CUDA toolkit that made it."""
        except (struct.error, ValueError, LookupError, OverflowError) as error:
            cause = str(error) if type(error) is ValueError else f"it is malformed ({error!r:.100})"
            fix = "Remove any compile option that changes the kind of output, and build again."
            raise CubinError(cause, fix) from None
        self.relocatable = self._elf.relocatable

    @property
    def kernels(self) -> list[str]:
        """The kernels' symbols."""
        return sorted(self._kernels)

    @cached_property
    def is_tile_ir(self) -> bool:
        """Whether the cubin was compiled from Tile IR, as cuTile's kernels are."""
        return any(symbol.name == _TILE_LAUNCH for symbol in self._symbols)

    def parameter_slots(self, symbol: str) -> list[ParameterSlot]:
        """Return where each parameter lies. Offsets vary by target, so C's rules cannot tell."""
        return self._attributes[symbol][0]

    def function(self, symbol: str, parameters: tuple[Parameter, ...]) -> Function:
        dims, index = self._attributes[symbol][1], self._kernels[symbol]
        code = self._elf.data(f".text.{symbol}")
        shared = self._elf.sections.get(f".nv.shared.{symbol}", Section()).size
        bound, records = dims.get(_MAX_THREADS), dict(self._records(f".nv.info.{symbol}"))
        stack = [self._usage.get((attribute, index), 0) for attribute in (_FRAME, _STACK)]
        return Function(
            symbol=symbol,
            parameters=parameters,
            code=hashlib.sha256(code).hexdigest()[:16],
            code_size=len(code),
            registers=self._usage.get((_REGISTERS, index), 0),
            static_shared=max(shared - _RESERVED_SHARED, 0) if self.target.sm >= 90 else shared,
            # Recursion makes the stack's size unknown, which is written as all ones.
            local=max((size for size in stack if size < 1 << 31), default=0),
            max_threads=math.prod(bound) if bound else None,
            block=dims.get(_REQUIRED_THREADS),
            cluster=dims.get(_CLUSTER),
            counts_clusters=_BLOCKS_ARE_CLUSTERS in records,
            needs_cluster=_EXPLICIT_CLUSTER in records and _CLUSTER not in records,
            max_cluster=int.from_bytes(records.get(_MAX_CLUSTER, b""), "little") or None,
        )

    def machine_code(self, symbol: str) -> bytes:
        return self._elf.data(f".text.{symbol}")

    def constants(self, symbol: str) -> bytes:
        """Return the literals that did not fit into a kernel's instructions."""
        return self._elf.data(f".nv.constant2.{symbol}")

    def variables(self) -> list[tuple[str, int, bool]]:
        """Return each global variable's symbol and size, and whether it is in constant memory."""
        found = (s for s in self._symbols if s.type == _OBJECT and s.section in _VARIABLES)
        own = (symbol for symbol in found if symbol.name != _TILE_LAUNCH)
        return sorted((symbol.name, symbol.size, symbol.section == _CONSTANTS) for symbol in own)

    def initial_values(self) -> bytes:
        return self._elf.data(_CONSTANTS) + self._elf.data(_INITIALIZED)

    def helpers(self) -> list[bytes]:
        """Return the code of each device function that was compiled apart from its callers."""
        texts = (name for name in self._elf.sections if name.startswith(".text."))
        return [self._elf.data(name) for name in texts if name[6:] not in self._kernels]

    def _origin(self) -> tuple[Target, int]:
        elf = self._elf
        if elf.abi < 8:
            return Target(elf.flags & 0xFF, "a" if elf.flags & 0x800 else ""), elf.version // 10
        sm, suffix = elf.flags >> 8 & 0xFF, ""
        if elf.flags & 0x8 or dict(self._records(".nv.compat")).get(_SPECIFIC, b"\0")[0]:
            suffix = "a"
        elif b"-arch sm_%df" % sm in elf.data(".note.nv.tkinfo"):
            suffix = "f"
        note = elf.data(".note.nv.cuinfo")  # CUDA 12 writes none.
        return Target(sm, suffix), struct.unpack_from("<H", note, 28)[0] // 10 if note else 12

    def _records(self, section: str) -> Iterator[tuple[int, bytes]]:
        data, position = self._elf.data(section), 0
        while position < len(data):
            form, attribute, value = struct.unpack_from("<BBH", data, position)
            length = value if form == 4 else 0
            start = position + (4 if form == 4 else 2)
            yield attribute, data[start : position + 4 + length]
            position += 4 + length


def as_tile_kernel(function: Function) -> Function:
    """Describe a Tile IR kernel, whose launch gives only a count of tile blocks.

    The driver takes the threads and the cluster from the cubin.
    """
    return replace(function, block=(1, 1, 1), cluster=None, counts_clusters=False)


def _kernels(symbols: list[Symbol]) -> dict[str, int]:
    """Return each kernel's index in the symbol table, by its name."""
    found: dict[str, int] = {}
    for index, symbol in enumerate(symbols):
        is_kernel = symbol.type == _FUNCTION and symbol.other & _ENTRY
        if is_kernel and found.setdefault(symbol.name, index) != index:
            raise ValueError(f"it has two kernels named {shortened(symbol.name)}")
    return found


def _decode(records: Iterator[tuple[int, bytes]]) -> tuple[list[ParameterSlot], dict[int, Dim3]]:
    slots, dims = {}, {}
    for attribute, payload in records:
        if attribute in (_PARAMETER, _LARGE_PARAMETER):
            _, ordinal, offset, word = struct.unpack("<IHHI", payload)
            slots[ordinal] = ParameterSlot(
                offset, word >> 18 if attribute == _PARAMETER else word & 0xFFFF
            )
        elif attribute in (_MAX_THREADS, _REQUIRED_THREADS, _CLUSTER):
            x, y, z = struct.unpack("<III", payload)
            dims[attribute] = x, y, z
    return [slots[ordinal] for ordinal in range(len(slots))], dims
