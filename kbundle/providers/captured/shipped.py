"""Indexes the variants of one kernel in a bundle, so that no later call has to read them all."""

from collections import defaultdict
from collections.abc import Iterable

from kbundle.model.candidates import encode
from kbundle.model.captured import answers_alike, shortage
from kbundle.model.code import Variant
from kbundle.model.devices import Profile
from kbundle.model.specializations import Specialization


class Shipped:
    def __init__(self, variants: Iterable[Variant]) -> None:
        self._all = {made: item for item in variants if (made := item.specialization)}
        self.assemblers = {made.assembler for made in self._all}
        self._params: dict[Specialization, frozenset[tuple[str, str]]] = {}
        self._alike: defaultdict[tuple[str, bytes], list[Specialization]] = defaultdict(list)
        for made in self._all:
            self._alike[made.definitions.digest, made.shape].append(made)

    def best(self, wanted: Specialization, device: Profile) -> Variant | None:
        """Return the variant that assumes the most of the call, and nothing false."""
        serving = [
            made
            for made in self._alike.get((wanted.definitions.digest, wanted.shape), ())
            if made.serves(wanted) and answers_alike(made, device)
            if made.assumed == wanted.assumed or not shortage(self._all[made], device)
        ]
        return self._all[max(serving, key=lambda made: made.assumptions)] if serving else None

    def nearest(self, wanted: Specialization) -> Specialization | None:
        """Return the most similar variant, for a message.

        One that serves the arguments is preferred, and then one from the same source.
        """
        self._params = self._params or {made: _params(made) for made in self._all}
        asked, own, shape = _params(wanted), wanted.definitions.digest, wanted.shape

        def distance(item: tuple[Specialization, frozenset[tuple[str, str]]]) -> tuple[int, bool]:
            made, params = item
            serves = made.shape == shape and made.serves(wanted)
            return 0 if serves else len(params ^ asked), made.definitions.digest != own

        return min(self._params.items(), key=distance, default=(None,))[0]


def _params(made: Specialization) -> frozenset[tuple[str, str]]:
    return frozenset((name, encode(value)) for name, value in made.candidate.params.items())
