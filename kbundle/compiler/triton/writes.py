"""Proves from a kernel's IR which of its pointers it never writes through.

An operation that is not known here counts as writing every operand. Values that pass through
`scf.while` or a branch are not told apart: if one of them is written, all are.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

_NAME = re.compile(r"%[\w$.-]+")
_VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
_OPERATION = re.compile(r"\s*(?:(%[^=]*)= )?\"?([\w.]*)(.*)")
_RESULTS = re.compile(r"(%[\w$.-]+)(?::(\d+))?")
_CARRIED = re.compile(r"(%[\w$.-]+) = (%[\w$.#-]+)")
_LOADS = {
    *("tt.load", "tt.descriptor_load", "tt.descriptor_gather", "ttg.async_copy_global_to_local"),
    *("ttng.async_tma_copy_global_to_local", "ttng.async_tma_gather"),
}
_STORES = {"tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_store"}
_VIEWS = {
    *("tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.advance", "tt.bitcast"),
    *("tt.make_tensor_ptr", "tt.make_tensor_descriptor", "tt.reshape", "tt.trans"),
    "ttg.convert_layout",
}
_UNTRACKED = "control"


def unwritten_arguments(ir: str, count: int) -> set[int]:
    """Return the positions of the arguments from which no written address can derive.

    The set is empty unless the kernel has the `count` arguments that the caller expects.
    """
    sources: defaultdict[str, set[str]] = defaultdict(set)
    arguments: list[str] = []
    written: list[str] = []
    yields_to: dict[int, list[str]] = {}
    """By indentation, the values that the innermost `scf.for` or `scf.if` gives its yields to."""
    for line in _with_unique_names(ir):
        results, operation, rest = _OPERATION.findall(line)[0]
        results, operands = _results(results), _VALUE.findall(rest)
        depth = len(line) - len(line.lstrip())
        if operation:
            yields_to.pop(depth, None)
        if operation == "tt.func":
            arguments = operands if rest.startswith(" public") else arguments
        elif operation in ("scf.for", "scf.if"):
            yields_to[depth] = results
            carried = _CARRIED.findall(rest.partition("iter_args")[2])
            for result, (inner, first) in zip(results, carried, strict=False):
                sources[inner].add(result)
                sources[result].add(first)
        elif operation == "scf.yield" and depth - 2 in yields_to:
            for result, operand in zip(yields_to[depth - 2], operands, strict=False):
                sources[result].add(operand)
        elif operation.startswith(("scf.", "cf.")) or not operation:
            sources[_UNTRACKED].update(results + operands)
            for value in results + operands:
                sources[value].add(_UNTRACKED)
        elif operation in _VIEWS:
            sources[results[0]].add(operands[0])
        elif operation == "arith.select":
            sources[results[0]].update(operands[1:])
        elif operation in _STORES:
            written.append(operands[0])
        elif operation not in _LOADS and _may_take_address(operation, rest):
            written += operands
    for value in written:
        written += sources.pop(value, ())
    if len(arguments) != count:
        return set()
    return {index for index, value in enumerate(arguments) if value not in written}


def _with_unique_names(ir: str) -> Iterator[str]:
    """Yield the lines with a suffix on each value, because sibling regions use the same names."""
    generation: Counter[str] = Counter()
    defined: list[tuple[int, str]] = []
    for line in ir.splitlines():
        depth = len(line) - len(line.lstrip())
        if line.startswith("}", depth):
            while defined and defined[-1][0] > depth:
                generation[defined.pop()[1]] += 1
        results, operation, rest = _OPERATION.findall(line)[0]
        defined += [(depth, name) for name in _NAME.findall(results)]
        if operation == "scf.for":
            defined += [(depth + 2, name) for name, _ in _CARRIED.findall(rest)]
        elif line.startswith("^", depth):
            defined += [(depth + 2, name) for name in _NAME.findall(line)]
        yield _NAME.sub(lambda name: f"{name[0]}.{generation[name[0]]}", line)


def _results(text: str) -> list[str]:
    """List the values that an operation defines. `%a:2` defines `%a#0` and `%a#1`."""
    return [
        f"{name}#{index}" if count else name
        for name, count in _RESULTS.findall(text)
        for index in range(int(count or 1))
    ]


def _may_take_address(operation: str, rest: str) -> bool:
    """Whether an operation may have a pointer or a descriptor among its operands.

    Only a plain operation without regions is sure to show its operands' types on its own line.
    """
    plain = operation.startswith(("tt.", "arith.", "math.")) and not rest.endswith("{")
    return not plain or "!tt.ptr" in rest or "tensordesc" in rest
