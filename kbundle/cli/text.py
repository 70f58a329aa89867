"""Makes users' text safe to show."""

import re

_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """Remove the control characters with which a user's text could command a terminal."""
    return _CONTROL.sub("", str(text))
