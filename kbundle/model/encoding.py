"""The JSON conventions of digests, and of the files that users keep."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kbundle.model.errors import RecordError, SpellingError


class NewerError(ValueError):
    """A later release wrote the record."""


def compact(value: object) -> bytes:
    """Return the canonical JSON of `value`, which is what gets hashed and stored in bundles."""
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def digest(value: object) -> str:
    return hashlib.sha256(compact(value)).hexdigest()[:32]


@contextmanager
def reading_record(place: object, kind: str, fix: str) -> Iterator[None]:
    """Turn whatever goes wrong while a JSON file is decoded into one clear error."""
    try:
        yield
    except OSError as error:
        raise RecordError(f"{place}: cannot read: {error.strerror}.", fix) from None
    except NewerError as error:
        raise RecordError(f"{place}: {error}.", "To keep it, upgrade kbundle.") from None
    except KeyError as error:
        raise RecordError(f"{place}: not a valid {kind}: it lacks {error}.", fix) from None
    except (ValueError, TypeError, AttributeError, IndexError, RecursionError) as error:
        cause = error.cause if isinstance(error, SpellingError) else f"{error}."
        raise RecordError(f"{place}: not a valid {kind}: {cause}", fix) from None


def parse_record(text: str, kind: str, version: int) -> dict[str, Any]:
    """Decode a versioned JSON document, inside `reading_record`."""
    document = json.loads(text)
    if not isinstance(document, dict) or document.get("format") != kind:
        raise ValueError(f'its "format" is not "{kind}"')
    if (found := typed(document["version"], int)) > version:
        raise NewerError(f"it has format version {found}, and this kbundle reads up to {version}")
    return document


def typed(value: Any, *kinds: type) -> Any:
    """Pass a decoded JSON value through, if it has one of the expected types."""
    if type(value) not in kinds:
        raise TypeError(f"expected {' or '.join(k.__name__ for k in kinds)}, found {value!r:.60}")
    return value
