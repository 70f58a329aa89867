"""Shares a bundle's bytes out among its candidates."""

from collections import Counter
from dataclasses import dataclass

from kbundle.bundle.reader import Bundle
from kbundle.model.code import Variant
from kbundle.model.targets import Target


@dataclass
class KernelSize:
    kernel: str
    target: Target
    candidates: int = 0
    bytes: int = 0


def weigh(bundle: Bundle) -> list[tuple[Variant, int]]:
    """Pair each variant with its share of its module's compressed size, by the size of its code."""
    variants, parts = list(bundle.variants()), bundle.parts()
    code: Counter[int] = Counter()
    for variant in variants:
        code[variant.module] += max(variant.function.code_size, 1)
    stored = {number: part.stored for number, part in parts.items()}
    return [
        (v, round(stored.get(v.module, 0) * max(v.function.code_size, 1) / code[v.module]))
        for v in variants
    ]


def by_kernel(weighed: list[tuple[Variant, int]]) -> dict[tuple[str, Target], KernelSize]:
    sizes: dict[tuple[str, Target], KernelSize] = {}
    for variant, size in weighed:
        own = sizes.setdefault(key := (variant.candidate.kernel, variant.target), KernelSize(*key))
        own.candidates, own.bytes = own.candidates + 1, own.bytes + size
    return sizes
