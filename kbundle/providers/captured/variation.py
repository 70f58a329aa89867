"""Finds the arguments that varied between a kernel's calls, and so will vary in production."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

from kbundle.model.errors import listing
from kbundle.model.specializations import Constant, Passed, Path, Specialization
from kbundle.model.warning import warning

_MANY_VALUES = 3
"""A constant that is no power of two is taken to follow a size once it has this many values."""
_MOST_WARNINGS = 5


def relaxations(calls: Iterable[Specialization]) -> dict[Specialization, Specialization]:
    """Map each call to its variant that assumes nothing of the arguments whose class varied.

    An integer's class says whether it is 1 or a multiple of 16. A pointer's is its alignment.
    """
    calls = [call for call in calls if call.assumed]
    classes: defaultdict[tuple[str, Path], set[tuple[int, bool]]] = defaultdict(set)
    for call in calls:
        for path, leaf in call.leaves():
            if isinstance(leaf, Passed):
                classes[call.kernel, path].add((leaf.multiple_of, leaf.is_one))
    return {
        call: call.relaxed({p for p, _ in call.leaves() if len(classes[call.kernel, p]) > 1})
        for call in calls
    }


def of_constants(
    calls: Iterable[Specialization], tuned: Container[tuple[str, str]]
) -> Iterator[str]:
    """Warn of constants that seem to follow a size. `tuned` has those that autotuners chose."""
    values: defaultdict[tuple[str, str, str], dict[str, object]] = defaultdict(dict)
    for call in calls:
        for name, argument in call.arguments.items():
            if isinstance(argument, Constant) and (call.kernel, name) not in tuned:
                values[call.kernel, name, call.definitions.digest][str(argument)] = argument.value
    varying = {
        (kernel, name): seen
        for (kernel, name, _), seen in sorted(values.items(), key=lambda item: item[0])
        if len(seen) >= (2 if _powers_of_two(seen.values()) else _MANY_VALUES)
    }
    texts = [_advice(*constant, seen) for constant, seen in varying.items()]
    if rest := [f"{name} of {kernel}" for kernel, name in varying][_MOST_WARNINGS:]:
        texts[_MOST_WARNINGS:] = [f"These constants varied too: {listing(rest, most=6)}."]
    return (warning("constant-varies", text) for text in texts)


def _advice(kernel: str, name: str, seen: dict[str, object]) -> str:
    spelled = sorted(seen, key=lambda text: (len(text), text))
    wanted = "each other value that production will give it"
    if powers := _powers_of_two(seen.values()):
        around = (1 << bits for bits in range(max(powers).bit_length() + 1))
        lacking = [str(n) for n in around if 2 * n >= min(powers) and n not in powers]
        wanted = f"each of {', '.join(lacking)} that can occur"
        if len(lacking) == 1:
            wanted = f"{lacking[0]}, if that can occur"
    return (
        f"The constant {name} of {kernel} took {len(seen)} values ({listing(spelled, most=6)}), "
        f"and any other will be a miss. If it follows a size, add a call to the workload whose "
        f"size sets {name} to {wanted}."
    )


def _powers_of_two(values: Iterable[object]) -> list[int]:
    """Return the values if they are all powers of two, as a size that is rounded up would be."""
    values = list(values)
    powers = [n for n in values if type(n) is int and n > 0 and n.bit_count() == 1]
    return powers if len(powers) == len(values) else []
