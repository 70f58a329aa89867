"""Reads what a file of ready code holds, and refuses one that is not what its name says."""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from kbundle.binaries import elf, fatbin
from kbundle.binaries.cubin import Cubin, CubinError, as_tile_kernel
from kbundle.compiler.cuda.ptx import COMMENTS
from kbundle.compiler.cuda.signatures import plain_name
from kbundle.compiler.cuda.variables import is_toolkits
from kbundle.compiler.jobs import Outcome
from kbundle.compiler.ready import parameters
from kbundle.model.code import Function, Module, StoredImage, Variable
from kbundle.model.encoding import digest
from kbundle.model.targets import Target

_PTX_OPENING = re.compile(r"\s*\.version\s+[\d.]+\s+\.target\s+(?:sm|compute)_(\d+)([af]?)")
_PTX_KERNEL = re.compile(r"\.entry\s+([\w$%]+)[^{;]*\{")
_FORMATS = {".cubin": "a cubin", ".fatbin": "a fatbin", ".ptx": "PTX"}


@dataclass(frozen=True, eq=False)
class Piece:
    """A PTX file, a cubin, or one cubin of a fatbin."""

    path: str
    member: int
    target: Target
    symbols: Sequence[str]
    image: StoredImage | None = None
    """None for PTX."""

    @cached_property
    def outcome(self) -> Outcome | None:
        """Its module and every function in it, if it is machine code."""
        if self.image is None:
            return None
        cubin = Cubin(bytes(self.image))
        functions, values = {}, cubin.initial_values()
        for symbol in self.symbols:
            functions[symbol] = function = function_of(cubin, symbol)
            if (data := values + cubin.constants(symbol)) or function.static_shared:
                facts = [function.code, function.static_shared, hashlib.sha256(data).hexdigest()]
                functions[symbol] = replace(function, identity=digest(facts)[:16])
        return Outcome({}, Module(self.image, cubin.cuda, variables_of(cubin)), functions)


def read_pieces(path: str, read: Callable[[], bytes], suffixes: Sequence[str]) -> list[Piece]:
    """`suffixes` are those of the formats to accept. Raises ValueError, with the cause and fix."""
    actual, named = _format(data := read()), os.path.splitext(path)[1]
    expected = [named] if named in suffixes else suffixes
    if actual not in expected:
        wanted = " or ".join(_FORMATS[suffix] for suffix in expected)
        if actual:
            raise ValueError(f"is {_FORMATS[actual]}, not {wanted}. Rename it to end in {actual}.")
        if data.startswith(b"version https://git-lfs"):
            raise ValueError("is a Git LFS pointer. Run `git lfs pull`.")
        raise ValueError(f"is {'not ' + wanted if data else 'empty'}. Make or copy it again.")
    if actual == ".cubin" and elf.is_host_code(data):
        raise ValueError(f"is host code. {elf.EXTRACT}")
    if actual == ".ptx":
        return [_ptx_piece(path, data)]
    pieces, relocatable = [], False
    try:
        for member, image in enumerate(unpack() for unpack in _cubins(data)):
            cubin, stored = Cubin(image), StoredImage(len(image), partial(_image, read, member))
            pieces.append(Piece(path, member, cubin.target, cubin.kernels, stored))
            relocatable |= cubin.relocatable
    except (CubinError, ValueError) as error:
        cause = error.flaw if isinstance(error, CubinError) else error
        raise ValueError(f"cannot be used: {cause}. Make or copy it again.") from None
    if relocatable:
        raise ValueError("is relocatable. Link it with `nvcc -dlink -cubin`, or drop -rdc.")
    if not pieces:
        raise ValueError("has no machine code. Name its PTX, which `cuobjdump -xptx all` extracts.")
    return pieces


def ptx_text(data: bytes) -> str:
    """Without comments, and with every line where it was."""
    text = os.fsdecode(data.removeprefix(b"\xef\xbb\xbf").rstrip(b"\0")).replace("\r\n", "\n")
    return COMMENTS.sub(lambda match: match[1] or "\n" * match[0].count("\n") or " ", text)


def function_of(cubin: Cubin, symbol: str) -> Function:
    function = cubin.function(symbol, parameters.from_symbol(symbol, cubin.parameter_slots(symbol)))
    return as_tile_kernel(function) if cubin.is_of_tiles else function


def variables_of(cubin: Cubin) -> tuple[Variable, ...]:
    """Machine code does not show which of them are written, so all that can be count as such."""
    return tuple(
        Variable(plain_name(symbol), symbol, size, constant=constant, written=not constant)
        for symbol, size, constant in cubin.variables()
        if not is_toolkits(symbol)
    )


def _format(data: bytes) -> str | None:
    if data.startswith((elf.MAGIC, fatbin.MAGIC)):
        return ".cubin" if data.startswith(elf.MAGIC) else ".fatbin"
    return ".ptx" if _PTX_OPENING.match(ptx_text(data[: 1 << 20])) else None


def _ptx_piece(path: str, data: bytes) -> Piece:
    opening = _PTX_OPENING.match(text := ptx_text(data))
    assert opening
    if (code := re.sub(r'"[^"\n]*"', "", text)).count("{") > code.count("}"):
        raise ValueError("is truncated: it ends inside a function. Make or copy it again.")
    return Piece(path, 0, Target(int(opening[1]), opening[2]), _PTX_KERNEL.findall(code))


def _cubins(data: bytes) -> Iterator[Callable[[], bytes]]:
    return fatbin.cubins(data) if data.startswith(fatbin.MAGIC) else iter([lambda: data])


def _image(read: Callable[[], bytes], member: int) -> bytes:
    return next(itertools.islice(_cubins(read()), member, None))()
