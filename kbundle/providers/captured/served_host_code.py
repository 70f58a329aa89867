"""The host code of one served bundle. Without consent, only its index is ever read."""

from collections import defaultdict
from functools import cached_property

from kbundle.bundle.host_parts import HostPart
from kbundle.bundle.reader import Bundle
from kbundle.model.devices import Profile
from kbundle.model.host_code import HostEntry

_Found = tuple[HostPart, HostEntry, slice]


class ServedHostCode:
    def __init__(self, bundle: Bundle, *, has_consent: bool) -> None:
        self._bundle, self._has_consent = bundle, has_consent
        self._latest: tuple[HostPart, bytes] | None = None

    def variants(self, jit: str, key: str, device: Profile) -> set[str]:
        return {entry.variant for _, entry, _ in self._index.get((jit, key, device), ())}

    def code(self, jit: str, key: str, device: Profile | None) -> list[bytes]:
        found = self._index.get((jit, key, device), ()) if self._has_consent else ()
        return [self._unpacked(part)[span] for part, _, span in found]

    def why_traced(self, name: str, cause: str) -> str | None:
        """None if nobody has reason to expect anything else."""
        label, is_shipped = (
            self._bundle.label,
            self._bundle.capture and self._bundle.capture.host_code,
        )
        if is_shipped and self._has_consent:
            return f"{name} is traced afresh, since {cause}. `kbundle check` lists all that are."
        if is_shipped:
            return (
                f"the host code in {label} is left unused, so {name} and any others are traced "
                "afresh. If you trust the bundle, pass --host-code or host_code=True."
            )
        lacking = f"{label} has no host code. Ship it with `host_code = true` in [capture]."
        return lacking if self._has_consent else None

    @cached_property
    def _index(self) -> dict[tuple[str, str, Profile | None], list[_Found]]:
        index = defaultdict(list)
        for part in self._bundle.host_parts:
            for entry, span in part.spans:
                index[entry.jit, entry.key, entry.device].append((part, entry, span))
        return index

    def _unpacked(self, part: HostPart) -> bytes:
        """One name's entries are asked for one after another."""
        if not (latest := self._latest) or latest[0] is not part:
            latest = self._latest = part, self._bundle.host_bytes(part)
        return latest[1]
