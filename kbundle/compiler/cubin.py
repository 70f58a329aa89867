"""Reads what a cubin says of its kernels: parameter layout, resources and launch bounds."""

import hashlib
import io
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kbundle.model.code import Dim3, Function, Parameter
from kbundle.model.errors import CompileError
from kbundle.model.targets import Target

_SYMBOL = struct.Struct("<IBBHQQ")
_FUNCTION, _ENTRY = 2, 0x10
_MAX_THREADS, _REQUIRED_THREADS, _CLUSTER = 0x05, 0x10, 0x3D
_EXPLICIT_CLUSTER, _MAX_CLUSTER, _BLOCKS_ARE_CLUSTERS = 0x3E, 0x3F, 0x5B
_PARAMETER, _LARGE_PARAMETER = 0x17, 0x45
_FRAME, _STACK, _REGISTERS = 0x11, 0x12, 0x2F
_RESERVED_SHARED = 1024
_MALFORMED = (struct.error, ValueError, LookupError, OverflowError)


@dataclass(frozen=True)
class ParameterSlot:
    """Where one parameter lies in a kernel's parameter block."""

    offset: int
    size: int


@dataclass(frozen=True)
class _Section:
    offset: int = 0
    size: int = 0


class Cubin:
    def __init__(self, image: bytes, target: Target) -> None:
        self._image, self._target = image, target
        try:
            self._sections = _sections(image)
            self._kernels = {
                self._name(name): index
                for index, (name, info, other, *_) in enumerate(self._symbols())
                if info & 0xF == _FUNCTION and other & _ENTRY
            }
            self._usage = {
                (attribute, struct.unpack("<II", payload)[0]): struct.unpack("<II", payload)[1]
                for attribute, payload in self._records(".nv.info")
                if attribute in (_FRAME, _STACK, _REGISTERS)
            }
            self._attributes = {
                name: _decode(self._records(f".nv.info.{name}")) for name in self._kernels
            }
        except _MALFORMED as error:
            raise CompileError(f"The compiler's output is not a valid cubin: {error!r}.") from None

    @property
    def kernels(self) -> list[str]:
        """The kernels' symbols."""
        return sorted(self._kernels)

    def parameter_slots(self, symbol: str) -> list[ParameterSlot]:
        """Where each parameter lies. Offsets differ by target, so C's rules cannot give them."""
        return self._attributes[symbol][0]

    def function(self, symbol: str, parameters: tuple[Parameter, ...]) -> Function:
        dims, index = self._attributes[symbol][1], self._kernels[symbol]
        code = self._data(f".text.{symbol}")
        shared = self._sections.get(f".nv.shared.{symbol}", _Section()).size
        bound, records = dims.get(_MAX_THREADS), dict(self._records(f".nv.info.{symbol}"))
        stack = [self._usage.get((attribute, index), 0) for attribute in (_FRAME, _STACK)]
        return Function(
            symbol=symbol,
            parameters=parameters,
            code=hashlib.sha256(code).hexdigest()[:16],
            code_size=len(code),
            registers=self._usage.get((_REGISTERS, index), 0),
            static_shared=max(shared - _RESERVED_SHARED, 0) if self._target.sm >= 90 else shared,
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
        return self._data(f".text.{symbol}")

    def constants(self, symbol: str) -> bytes:
        """The literals that did not fit into a kernel's instructions."""
        return self._data(f".nv.constant2.{symbol}")

    def _data(self, section: str) -> bytes:
        place = self._sections.get(section, _Section())
        return self._image[place.offset : place.offset + place.size]

    def _symbols(self) -> Iterator[tuple[Any, ...]]:
        # By `struct`: with CUB there are a thousand, and pyelftools takes 50 ms over them.
        return _SYMBOL.iter_unpack(self._data(".symtab"))

    def _name(self, offset: int) -> str:
        start = self._sections[".strtab"].offset + offset
        return self._image[start : self._image.index(0, start)].decode()

    def _records(self, section: str) -> Iterator[tuple[int, bytes]]:
        data, position = self._data(section), 0
        while position < len(data):
            form, attribute, value = struct.unpack_from("<BBH", data, position)
            length = value if form == 4 else 0
            yield attribute, data[position + 4 : position + 4 + length]
            position += 4 + length


def _sections(image: bytes) -> dict[str, _Section]:
    # Imported late: it is slow to import, and only workers read cubins.
    from elftools.common.exceptions import ELFError
    from elftools.construct.core import ConstructError
    from elftools.elf.elffile import ELFFile

    try:
        elf: Any = ELFFile(io.BytesIO(image))
        if elf["e_machine"] != "EM_CUDA" or elf.elfclass != 64:
            raise ValueError("it is for another machine")
        return {s.name: _Section(s["sh_offset"], s["sh_size"]) for s in elf.iter_sections()}
    except (ELFError, ConstructError) as error:
        raise ValueError(str(error)) from None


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
