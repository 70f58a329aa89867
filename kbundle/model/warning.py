"""Gives each warning a short name, under which docs/messages.md explains it."""

import re

_NAMED = re.compile(r"(warning\[[a-z-]+\]:) (.*)", re.DOTALL)


def warning(name: str, text: str) -> str:
    """The text of a warning, as reports and logs show it. `name` must be a literal."""
    return f"warning[{name}]: {text}"


def split_warning(message: str) -> tuple[str, str]:
    """Separate a warning's label from its text. Any other message has an empty label."""
    found = _NAMED.fullmatch(message)
    return (found[1], found[2]) if found else ("", message)
