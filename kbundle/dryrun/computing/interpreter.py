"""Runs the program instances of a kernel's grid in turn, within a budget of steps."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy

from kbundle.dryrun.computing import arithmetic
from kbundle.dryrun.computing.ir import NotComputable, Operation, Region, Type, parse
from kbundle.dryrun.computing.memory import Memory
from kbundle.dryrun.computing.values import Value, any_of, dtype_of, rounded
from kbundle.dryrun.computing.writes import STORES, written_by

BUDGET = 1_000_000
"""The most steps that one launch may take. A step is one operation on a few integers, and takes
some microseconds."""
_FLOAT_STEPS = 250
"""The cost in steps of an operation on floats. It is high so that bookkeeping kernels, which have
few such operations, fit the budget, and a model's kernels do not."""
_IGNORED = ("gpu.barrier", "ttg.barrier", "llvm.intr.assume", "tt.assert", "tt.print")
_EXITS = ("tt.return", "scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return")
_COMBINING = ("tt.reduce", "tt.scan")
_CONTROL = ("scf.if", "scf.for", "scf.while", "tt.call", "cf.br", "cf.cond_br")
_NEED_LAUNCH_STATE = ("tt.get_program_id", "tt.get_num_programs", "tt.load", *STORES)

Scope = dict[str, Value]


class TooLarge(NotComputable):
    """The launch would take more steps than the budget has."""


class Program:
    def __init__(self, text: str) -> None:
        """Parse `text`, a module of Triton's IR. Raises NotComputable if it cannot be run."""
        self.functions = parse(text)
        self.kernel = next(f for f in self.functions.values() if f.words[0] == "public")
        self.parameters = self.kernel.types
        self.written, self.writes_by_table = written_by(self.kernel, self.functions)
        self.steps: dict[Operation, tuple[int, arithmetic.Function | None]] = {}
        for function in self.functions.values():
            combining = (found for found in function.inside() if found.name in _COMBINING)
            unordered = {inner for found in combining for inner in found.inside()}
            for operation in function.inside():
                # A function that was not inlined may be called from a reduction.
                in_any_order = operation in unordered or function is not self.kernel
                self.steps[operation] = _cost(operation), _function(operation, in_any_order)
        first = self.kernel.regions[0][""].operations
        self._fewest_steps = sum(self.steps[operation][0] for operation in first)
        """The fewest steps that one program instance can take."""

    def is_too_large(self, programs: int) -> bool:
        """Whether this many program instances exceed the budget, before any loop or branch."""
        return programs * self._fewest_steps > BUDGET

    def run(self, grid: Sequence[int], arguments: Sequence[Any], memory: Memory) -> None:
        """Run one launch, whose `arguments` are numbers and addresses.

        If this raises, `memory` is left unchanged.
        """
        try:
            with numpy.errstate(all="ignore"):
                pairs = zip(self.parameters, arguments, strict=True)
                _Launch(self, grid, memory).run([_argument(*pair) for pair in pairs])
        except BaseException:
            memory.undo()
            raise
        memory.commit()


class _Launch:
    def __init__(self, program: Program, grid: Sequence[int], memory: Memory) -> None:
        self._program, self._grid, self._memory = program, (*grid, 1, 1)[:3], memory
        self._place: tuple[int, ...] = ()
        self._steps = self._limit = 0
        self._has_guessed = False

    def run(self, arguments: list[Value]) -> None:
        program, count = self._program, math.prod(self._grid)
        if program.is_too_large(count):
            raise TooLarge
        places = itertools.product(*map(range, reversed(self._grid)))
        for done, place in enumerate(places):
            # Early instances may exceed their share of the budget, but only so far, so that a
            # hopeless launch stops soon.
            self._limit = min(BUDGET, BUDGET // 10 + 2 * BUDGET * (done + 1) // count)
            self._place = place[::-1]
            self._region(program.kernel.regions[0], arguments, {})
        if self._has_guessed:
            if program.writes_by_table:
                raise NotComputable("it branches on a made-up value, and writes through a table")
            for index in program.written:
                self._memory.mark_uncertain(int(arguments[index].data))

    def _region(self, region: Region, arguments: Sequence[Value], scope: Scope) -> list[Value]:
        block, steps = region[""], self._program.steps
        while True:
            scope.update(zip(block.parameters, arguments, strict=True))
            for operation in block.operations:
                cost, function = steps[operation]
                self._spend(cost)
                operands = [scope[name] for name in operation.operands]
                if function:
                    result = function(*operands)
                elif operation.name in _EXITS:
                    return operands
                elif operation.name.startswith("cf."):
                    is_first = operation.name == "cf.br" or self._decide(operands[0])
                    label, names = operation.targets()[0 if is_first else 1]
                    block, arguments = region[label], [scope[name] for name in names]
                    break
                else:
                    result = self._perform(operation, operands, scope)
                if type(result) is Value:
                    scope[operation.results[0]] = result
                elif result:
                    scope.update(zip(operation.results, result, strict=True))
            else:
                return []

    def _perform(self, operation: Operation, operands: list[Value], scope: Scope) -> Any:
        regions, memory = operation.regions, self._memory
        match operation.name:
            case "tt.load":
                return memory.load(operation.types[0].element, *operands)
            case "tt.store":
                return memory.store(operation.types[0].element, *operands)
            case "tt.get_program_id" | "tt.get_num_programs":
                numbers = self._place if operation.name == "tt.get_program_id" else self._grid
                return Value(numpy.int32(numbers["xyz".index(operation.words[0])]))
            case "scf.if":
                taken = regions[0 if self._decide(operands[0]) else 1 :]
                return self._region(taken[0], [], scope) if taken else None
            case "scf.for":
                start, stop, step = (self._decide(bound) for bound in operands[:3])
                if step <= 0 or operation.words[0] == "unsigned":
                    raise NotComputable("a loop does not count up")
                carried, number = operands[3:], operands[0].data.dtype.type
                for index in range(start, stop, step):
                    self._spend(1)
                    carried = self._region(regions[0], [Value(number(index)), *carried], scope)
                return carried
            case "scf.while":
                while True:
                    condition, *operands = self._region(regions[0], operands, scope)
                    if not self._decide(condition):
                        return operands
                    operands = self._region(regions[1], operands, scope)
            case "tt.call":
                callee = self._program.functions[operation.symbol]
                return self._region(callee.regions[0], operands, {})
            case "tt.reduce" | "tt.scan":
                axis = operation.number("axis")
                move = partial(numpy.moveaxis, source=axis, destination=0)
                rows = [a.spread(a.data.shape).rearranged(move) for a in operands]
                if any(row.origin is not None for row in rows):
                    raise NotComputable("it reduces pointers")
                fold = self._reduce if operation.name == "tt.reduce" else self._scan
                return fold(operation, rows, scope)
        kind = "cas" if operation.name == "tt.atomic_cas" else operation.words[0]
        # Lanes that share an address take turns, at some tens of steps each.
        self._spend(30 * int(numpy.unique(operands[0].data, return_counts=True)[1].max()))
        return memory.update(kind, operation.types[0].element, *operands)

    def _reduce(self, operation: Operation, rows: list[Value], scope: Scope) -> list[Value]:
        first, *rest = operation.regions[0][""].operations
        is_sum = first.name == "arith.addi" and len(rest) == len(rows) == 1
        if is_sum and len(set(first.operands) & {*operation.regions[0][""].parameters}) == 2:
            data, made_up, _ = rows[0]
            if data.dtype != bool:
                return [Value(data.sum(0, data.dtype), made_up.any(0))]
        while len(rows[0].data) > 1:
            even, odd = _sliced(rows, slice(0, None, 2)), _sliced(rows, slice(1, None, 2))
            rows = self._combine(operation, even, odd, scope)
            # A GPU may combine a pair in either order, which decides a tie between two indices.
            swapped = self._combine(operation, odd, even, scope)
            pairs = zip(rows, swapped, strict=True)
            rows = [Value(a.data, a.made_up | b.made_up | (a.data != b.data)) for a, b in pairs]
        return _sliced(rows, 0)

    def _scan(self, operation: Operation, rows: list[Value], scope: Scope) -> list[Value]:
        order = slice(None, None, -1 if "reverse = true" in operation.text else 1)
        rows = [row.rearranged(numpy.array) for row in _sliced(rows, order)]
        for power in range((len(rows[0].data) - 1).bit_length()):
            early, late = slice(None, -(1 << power)), slice(1 << power, None)
            joined = self._combine(operation, _sliced(rows, early), _sliced(rows, late), scope)
            for row, new in zip(rows, [new.rearranged(numpy.array) for new in joined], strict=True):
                row.data[late], row.made_up[late] = new.data, new.made_up
        back = partial(numpy.moveaxis, source=0, destination=operation.number("axis"))
        return [row.rearranged(back) for row in _sliced(rows, order)]

    def _combine(
        self, operation: Operation, left: list[Value], right: list[Value], scope: Scope
    ) -> list[Value]:
        """Run a reduction's or scan's region, which combines one pair, on all pairs at once."""
        self._spend(10 + left[0].data.size // 128)
        results = self._region(operation.regions[0], left + right, scope)
        return [result.spread(left[0].data.shape) for result in results]

    def _decide(self, value: Value) -> int:
        """Return the value of a branch condition or loop bound.

        If the value is made up, everything that the kernel may write becomes made up too.
        """
        if value.data.ndim:
            raise NotComputable("a reduction branches")
        self._has_guessed |= any_of(value.made_up)
        return int(value.data)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._limit:
            raise TooLarge


def _function(operation: Operation, in_any_order: bool) -> arithmetic.Function | None:
    """Return the function that computes an operation, or None if it needs more than operands."""
    if operation.name in _IGNORED:
        return lambda *_: None
    if operation.name in (*_EXITS, *_COMBINING, *_CONTROL, *_NEED_LAUNCH_STATE):
        return None
    return arithmetic.function_for(operation, in_any_order=in_any_order)


def _cost(operation: Operation) -> int:
    is_access = operation.name in ("tt.load", *STORES)
    if is_access and "f" in operation.types[0].element:
        return _FLOAT_STEPS * (1 + operation.size // 1024)
    if is_access:
        return 10 + operation.size // 64
    is_float = operation.name != "arith.constant" and any(t.is_float for t in operation.types)
    return (_FLOAT_STEPS if is_float else 1) * (1 + operation.size // 1024)


def _argument(kind: Type, given: Any) -> Value:
    if kind.is_pointer:
        return Value(numpy.int64(given), False, numpy.int64(given))
    if kind.is_float:
        # Triton's launcher has its own ways of narrowing a float to 16 bits.
        return Value(rounded(numpy.float64(given), kind.element), kind.element.endswith("16"))
    return Value(numpy.uint64(operator.index(given) % (1 << 64)).astype(dtype_of(kind.element)))


def _sliced(rows: list[Value], index: slice | int) -> list[Value]:
    return [row.rearranged(operator.itemgetter(index)) for row in rows]
