"""Reads what a file of ready code holds, and what keeps any of that from being used."""

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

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
PTX_KERNEL = re.compile(r"\.entry\s+([\w$%]+)[^{;]*\{")
_FORMATS = {".cubin": "a cubin", ".fatbin": "a fatbin", ".ptx": "PTX"}
_AGAIN = "Make or copy it again."
_TAGS = ("cute::", "cutlass::")
"""Their headers put empty constants, such as `cute::_`, into every module. Each takes a byte."""


class Piece(NamedTuple):
    """A PTX file, a cubin, or one cubin of a fatbin."""

    path: str
    member: int
    target: Target | None
    """None for a fatbin with no machine code."""
    symbols: tuple[str, ...] | None
    """None if they cannot be read."""
    size: int = 0
    """Of its cubin, so 0 for PTX."""
    flaw: str = ""
    """Why it cannot be used, and the fix, to follow its path."""


def read_pieces(path: str, data: bytes, suffixes: Sequence[str]) -> list[Piece]:
    """`suffixes` are those of the formats to accept.

    Raises ValueError, with the cause and fix, only if there is no telling what the file is for.
    """
    actual, named = _format(data), os.path.splitext(path)[1]
    expected = [named] if named in suffixes else suffixes
    wanted = " or ".join(_FORMATS[suffix] for suffix in expected)
    if not actual:
        if data.startswith(b"version https://git-lfs"):
            raise ValueError("is a Git LFS pointer. Run `git lfs pull`.")
        raise ValueError(f"is {'not ' + wanted if data else 'empty'}. {_AGAIN}")
    if elf.is_host_code(data):
        raise ValueError(f"is host code. {elf.EXTRACT}")
    pieces = [_ptx_piece(path, data)] if actual == ".ptx" else _cubin_pieces(path, data)
    if actual in expected:
        return pieces
    flaw = f"is {_FORMATS[actual]}, not {wanted}. Rename it to end in {actual}."
    return [piece._replace(symbols=None, flaw=flaw) for piece in pieces]


def outcome_of(piece: Piece, read: Callable[[], bytes]) -> Outcome:
    """The module of a piece of machine code, and every function in it. `read` gives its file."""
    image = StoredImage(piece.size, lambda: image_of(piece, read()))
    cubin = Cubin(bytes(image))
    functions, values = {}, cubin.initial_values()
    for symbol in cubin.kernels:
        functions[symbol] = function = function_of(cubin, symbol)
        if (data := values + cubin.constants(symbol)) or function.static_shared:
            facts = [function.code, function.static_shared, hashlib.sha256(data).hexdigest()]
            functions[symbol] = replace(function, identity=digest(facts)[:16])
    return Outcome({}, Module(image, cubin.cuda, variables_of(cubin)), functions)


def image_of(piece: Piece, data: bytes) -> bytes:
    if not data.startswith(fatbin.MAGIC):
        return data
    return next(itertools.islice(fatbin.cubins(data), piece.member, None)).unpack()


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
        if not is_toolkits(symbol) and not (size == 1 and plain_name(symbol).startswith(_TAGS))
    )


def _format(data: bytes) -> str | None:
    if data.startswith((elf.MAGIC, fatbin.MAGIC)):
        return ".cubin" if data.startswith(elf.MAGIC) else ".fatbin"
    return ".ptx" if _PTX_OPENING.match(ptx_text(data[: 1 << 20])) else None


def _ptx_piece(path: str, data: bytes) -> Piece:
    opening = _PTX_OPENING.match(text := ptx_text(data))
    assert opening
    target, code = Target(int(opening[1]), opening[2]), re.sub(r'"[^"\n]*"', "", text)
    if code.count("{") > code.count("}"):
        flaw = f"is truncated: it ends inside a function. {_AGAIN}"
        return Piece(path, 0, target, None, flaw=flaw)
    return Piece(path, 0, target, tuple(PTX_KERNEL.findall(code)))


def _cubin_pieces(path: str, data: bytes) -> list[Piece]:
    try:
        if data.startswith(fatbin.MAGIC):
            members = list(fatbin.cubins(data))
        else:
            members = [fatbin.Member(elf.capability(data), partial(bytes, data))]
        pieces = [_cubin_piece(path, *numbered) for numbered in enumerate(members)]
    except (CubinError, ValueError) as error:
        raise ValueError(_unusable(error)) from None
    flaw = "has no machine code. Name its PTX, which `cuobjdump -xptx all` extracts."
    return pieces or [Piece(path, 0, None, None, flaw=flaw)]


def _cubin_piece(path: str, number: int, member: fatbin.Member) -> Piece:
    try:
        cubin = Cubin(image := member.unpack())
    except (CubinError, ValueError) as error:
        if not member.sm:
            raise
        return Piece(path, number, Target(member.sm), None, flaw=_unusable(error))
    flaw = "is relocatable. Link it with `nvcc -dlink -cubin`, or drop -rdc." * cubin.relocatable
    return Piece(path, number, cubin.target, tuple(cubin.kernels), len(image), flaw)


def _unusable(error: Exception) -> str:
    return f"cannot be used: {error.flaw if isinstance(error, CubinError) else error}. {_AGAIN}"
