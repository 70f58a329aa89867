"""Separates the cubin from the host module that CuTe's compiler makes, and joins them again.

The module holds the cubin as one of its strings. The two are stored apart, so that a bundle holds
this cubin like any other.
"""

import re

from kbundle.binaries import fatbin

_BINARY = re.compile(r'(?<=_binary\(")[^"]+')
_ESCAPE = re.compile(rb"\\(\\|[0-9A-F]{2})")
_HOLE = "<kbundle cubin>"


def split(text: str) -> tuple[str, bytes]:
    """Return a module's text with a placeholder for its cubin, and the cubin.

    Raises ValueError unless the module has exactly one cubin, uncompressed.
    """
    if len(found := _BINARY.findall(text)) != 1:
        raise ValueError(f"it makes {len(found)} binaries, and only one can be shipped")
    binary = _ESCAPE.sub(_unescaped, found[0].encode())
    cubins = [member.unpack() for member in fatbin.cubins(binary)]
    if len(cubins) != 1 or cubins[0] not in binary:
        raise ValueError("its binary is not one plain cubin")
    before, cubin, after = binary.partition(cubins[0])
    return text.replace(found[0], _escaped(before) + _HOLE + _escaped(after)), cubin


def join(host: str, cubin: bytes) -> str:
    return host.replace(_HOLE, _escaped(cubin))


def _unescaped(match: re.Match[bytes]) -> bytes:
    return b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode())


def _escaped(data: bytes) -> str:
    return "\\" + data.hex("\\") if data else ""
