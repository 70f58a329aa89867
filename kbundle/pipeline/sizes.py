"""Shares a bundle's bytes out among its candidates."""

from collections import Counter
from dataclasses import dataclass

from kbundle.bundle.reader import Bundle
from kbundle.model.code import Variant
from kbundle.model.targets import Target


@dataclass(frozen=True)
class Share:
    candidates: int = 0
    bytes: int = 0


def weigh(bundle: Bundle) -> list[tuple[Variant, int]]:
    """Each candidate's part of its module's compressed size, in proportion to its code."""
    variants, parts = list(bundle.variants()), bundle.parts()
    code: Counter[int] = Counter()
    for variant in variants:
        code[variant.module] += max(variant.function.code_size, 1)
    stored = {number: part.stored for number, part in parts.items()}
    return [
        (v, round(stored.get(v.module, 0) * max(v.function.code_size, 1) / code[v.module]))
        for v in variants
    ]


def by_kernel(weighed: list[tuple[Variant, int]]) -> dict[tuple[str, Target], Share]:
    shares: dict[tuple[str, Target], Share] = {}
    for variant, size in weighed:
        old = shares.get(key := (variant.candidate.kernel, variant.target), Share())
        shares[key] = Share(old.candidates + 1, old.bytes + size)
    return shares
