"""Sizes in bytes, as people write them."""

import re

from kbundle.model.errors import SpellingError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmg])(i?))?b?", re.IGNORECASE)


def parse_size(spelling: object) -> int:
    """Read a number of bytes, or text such as "512 KiB" or "2 MB". Raises SpellingError."""
    if not (match := _SIZE.fullmatch(str(spelling).strip())):
        raise SpellingError(f"{spelling!r} is not a size.", 'Write bytes, or text such as "2 MB".')
    power = " kmg".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
