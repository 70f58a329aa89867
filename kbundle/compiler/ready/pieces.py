"""Splits a file of ready code into pieces, and finds the flaws that make a piece unusable."""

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
from kbundle.compiler.cuda.variables import is_toolkit_symbol
from kbundle.compiler.jobs import Outcome
from kbundle.compiler.ready import parameters
from kbundle.model.code import Function, Module, StoredImage, Variable
from kbundle.model.encoding import digest
from kbundle.model.errors import Error
from kbundle.model.targets import Target

_PTX_OPENING = re.compile(r"\s*\.version\s+[\d.]+\s+\.target\s+(?:sm|compute)_(\d+)([af]?)")
PTX_KERNEL = re.compile(r"\.entry\s+([\w$%]+)[^{;]*\{")
_FORMATS = {".cubin": "a cubin", ".fatbin": "a fatbin", ".ptx": "PTX"}
_AGAIN = "Make or copy it again."
_TAGS = ("cute::", "cutlass::")
"""Namespaces whose headers put empty one-byte constants, such as `cute::_`, into every module."""


class Piece(NamedTuple):
    """A PTX file, a cubin, or one cubin of a fatbin."""

    path: str
    member: int
    target: Target | None
    """The target of the code. It is None for a fatbin with no machine code."""
    symbols: tuple[str, ...] | None
    """The symbols of the piece's kernels, or None if they cannot be read."""
    size: int = 0
    """The size of the cubin in bytes. It is 0 for PTX."""
    flaw: str = ""
    """Why the piece cannot be used, as the rest of a sentence that starts with its path."""
    fix: str = ""


class UnreadableFileError(Error):
    """A file is so damaged, or so unlike ready code, that even its target is unknown."""


def read_pieces(path: str, data: bytes, suffixes: Sequence[str]) -> list[Piece]:
    """Return the pieces of a file. `suffixes` are those of the formats to accept.

    A problem is normally recorded as a piece's `flaw`. Raises UnreadableFileError only if the
    file's target cannot be told. Its cause is written to follow the path.
    """
    actual, named = _format(data), os.path.splitext(path)[1]
    expected = [named] if named in suffixes else suffixes
    wanted = " or ".join(_FORMATS[suffix] for suffix in expected)
    if not actual:
        if data.startswith(b"version https://git-lfs"):
            raise UnreadableFileError("is a Git LFS pointer.", "Run `git lfs pull`.")
        raise UnreadableFileError(f"is {'not ' + wanted if data else 'empty'}.", _AGAIN)
    if elf.is_host_code(data):
        raise UnreadableFileError("is host code.", elf.EXTRACT)
    pieces = [_ptx_piece(path, data)] if actual == ".ptx" else _cubin_pieces(path, data)
    if actual in expected:
        return pieces
    flaw, fix = f"is {_FORMATS[actual]}, not {wanted}.", f"Rename it to end in {actual}."
    return [piece._replace(symbols=None, flaw=flaw, fix=fix) for piece in pieces]


def outcome_of(piece: Piece, read: Callable[[], bytes]) -> Outcome:
    """Return the module and the functions of a piece of machine code. `read` returns its file."""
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
    """Decode PTX and remove its comments, keeping the line numbers."""
    text = os.fsdecode(data.removeprefix(b"\xef\xbb\xbf").rstrip(b"\0")).replace("\r\n", "\n")
    return COMMENTS.sub(lambda match: match[1] or "\n" * match[0].count("\n") or " ", text)


def function_of(cubin: Cubin, symbol: str) -> Function:
    function = cubin.function(symbol, parameters.from_symbol(symbol, cubin.parameter_slots(symbol)))
    return as_tile_kernel(function) if cubin.is_tile_ir else function


def variables_of(cubin: Cubin) -> tuple[Variable, ...]:
    """List a cubin's variables. Machine code does not show writes, so all but constants count."""
    return tuple(
        Variable(plain_name(symbol), symbol, size, constant=constant, written=not constant)
        for symbol, size, constant in cubin.variables()
        if not is_toolkit_symbol(symbol)
        and not (size == 1 and plain_name(symbol).startswith(_TAGS))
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
        flaw = "is truncated: it ends inside a function."
        return Piece(path, 0, target, None, flaw=flaw, fix=_AGAIN)
    return Piece(path, 0, target, tuple(PTX_KERNEL.findall(code)))


def _cubin_pieces(path: str, data: bytes) -> list[Piece]:
    try:
        if data.startswith(fatbin.MAGIC):
            members = list(fatbin.cubins(data))
        else:
            members = [fatbin.Member(elf.capability(data), partial(bytes, data))]
        pieces = [_cubin_piece(path, *numbered) for numbered in enumerate(members)]
    except (CubinError, ValueError) as error:
        raise UnreadableFileError(_unusable(error), _AGAIN) from None
    flaw, fix = "has no machine code.", "Name its PTX, which `cuobjdump -xptx all` extracts."
    return pieces or [Piece(path, 0, None, None, flaw=flaw, fix=fix)]


def _cubin_piece(path: str, number: int, member: fatbin.Member) -> Piece:
    try:
        cubin = Cubin(image := member.unpack())
    except (CubinError, ValueError) as error:
        if not member.sm:
            raise
        return Piece(path, number, Target(member.sm), None, flaw=_unusable(error), fix=_AGAIN)
    piece = Piece(path, number, cubin.target, tuple(cubin.kernels), len(image))
    if cubin.relocatable:
        fix = "Link it with `nvcc -dlink -cubin`, or drop -rdc."
        return piece._replace(flaw="is relocatable.", fix=fix)
    return piece


def _unusable(error: Exception) -> str:
    return f"cannot be used: {error.flaw if isinstance(error, CubinError) else error}."
