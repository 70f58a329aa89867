"""The recipe's expression language: a closed subset of Python's syntax, never given to `eval`.

Text becomes a tree of closures. Every operation is bounded in time and memory, so an expression
from an untrusted bundle can do nothing but yield a value or raise.
"""

import ast
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kbundle.model.dtypes import CType
from kbundle.model.errors import ArgumentError, RecipeError, suggestion

MAX_LENGTH = 2000
MAX_DEPTH = 64
MAX_BITS = 256
MAX_ALIGNMENT = 256
DEVICE_NAMES = ("sm", "sm_count")

Values = Mapping[str, Any]
"""What expressions read: parameters, device names, and facts such as `rows` or `x.shape`."""
Evaluator = Callable[[Any], Any]
_FAILURES = (ArithmeticError, TypeError, ValueError, IndexError)


def _number(value: Any) -> Any:
    if isinstance(value, int):
        if value.bit_length() > MAX_BITS:
            raise OverflowError("a value is too large")
    elif not isinstance(value, float):
        raise TypeError(f"{value!r} is not a number")
    return value


def _exponent(value: Any) -> Any:
    if value > MAX_BITS:
        raise OverflowError("a value is too large")
    return value


def _pow2(value: Any) -> int:
    whole = operator.index(value)
    return 1 << (whole - 1).bit_length() if whole > 0 else 1


_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda a, b: a ** _exponent(b),
    ast.LShift: lambda a, b: a << _exponent(b),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, tuple[Callable[..., Any], range]] = {
    "cdiv": (lambda a, b: -(-a // b), range(2, 3)),
    "pow2": (_pow2, range(1, 2)),
    "min": (min, range(2, MAX_LENGTH)),
    "max": (max, range(2, MAX_LENGTH)),
}
_USAGE = {
    "cdiv": "cdiv(a, b)",
    "pow2": "pow2(n)",
    "min": "min(a, b, ...)",
    "max": "max(a, b, ...)",
    "aligned": "aligned(array, bytes)",
    "ctype": "ctype(array)",
}
_TOML_BOOLEANS = {"true": True, "false": False}


@dataclass(frozen=True)
class Expression:
    text: str
    """The expression in canonical spelling, so that reformatting a recipe changes no digest."""
    place: str = field(compare=False)
    reads: frozenset[str] = field(compare=False)
    _tree: ast.expr = field(compare=False, repr=False)
    _root: Evaluator = field(compare=False, repr=False)

    def to_json(self) -> str:
        return self.text

    @classmethod
    def parse(
        cls, text: str, place: str, parameters: Collection[str], arguments: Collection[str]
    ) -> "Expression":
        if len(text) > MAX_LENGTH:
            raise RecipeError(
                f"{place}: the expression has {len(text)} characters and the limit is "
                f"{MAX_LENGTH}.",
                "Split it into several.",
            )
        try:
            tree = ast.parse(" ".join(text.strip().splitlines()), place, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise RecipeError(
                f"{place}: cannot parse {text!r:.80}.",
                "Expressions use Python's syntax: write `and`, `or`, `not` and `a if c else b`.",
            ) from None
        builder = _Builder(place, parameters, arguments)
        root = builder.build(tree, 0)
        canonical = ast.unparse(tree)
        return cls(
            canonical if len(canonical) <= MAX_LENGTH else text,
            place,
            frozenset(builder.reads),
            tree,
            root,
        )

    def given(self, known: Values, varying: Sequence[str]) -> Evaluator:
        """Return the expression as a function of a tuple of the `varying` values.

        All that `known` alone decides is worked out in advance. Where the expression would raise,
        the function raises too, but without the explanation.
        """
        names = {name.partition(".")[0] for name in self.reads}
        keys = {name: position for position, name in enumerate(varying)}
        return _Builder(self.place, (), names, known, keys).build(self._tree, 0)

    def __call__(self, values: Values) -> Any:
        try:
            return self._root(values)
        except _FAILURES as error:
            raise self.failure(values, f"cannot be evaluated: {error}") from None
        except KeyError as error:
            name = error.args[0]
            argument = name.split(".")[0]
            cause = f"reads {name}, which the value passed for {argument} lacks"
            kind = "an array" if "." in name else "a number"
            fix = f"Pass {kind} for {argument}, or change the expression in the recipe."
            raise self.failure(values, cause, fix) from None

    def failure(
        self,
        values: Values,
        cause: str,
        fix: str = "Correct the call's arguments, or the expression in the recipe.",
    ) -> ArgumentError:
        known = ", ".join(f"{name}={values[name]!r}" for name in sorted(self.reads & set(values)))
        if known:
            cause += f" ({known})"
        return ArgumentError(f"{self.place}: `{self.text}` {cause}.", fix)


@dataclass
class _Builder:
    place: str
    parameters: Collection[str]
    arguments: Collection[str]
    known: Values = field(default_factory=dict)
    keys: Mapping[str, int] = field(default_factory=dict)
    """The position of each value, where an evaluator is given a tuple instead of a mapping."""
    reads: list[str] = field(default_factory=list)

    def build(self, node: ast.expr, depth: int) -> Evaluator:
        earlier = len(self.reads)
        built = self._translate(node, depth)
        if any(name not in self.known for name in self.reads[earlier:]):
            return built
        try:
            constant = built(())
        except _FAILURES:
            # It must still fail, but only where a call gets as far as evaluating it.
            return built
        return _Constant(constant)

    def _translate(self, node: ast.expr, depth: int) -> Evaluator:
        if depth > MAX_DEPTH:
            raise self.refuse(f"the expression nests deeper than {MAX_DEPTH}.", "Simplify it.")

        def sub(child: ast.expr) -> Evaluator:
            return self.build(child, depth + 1)

        match node:
            case ast.Constant(value=bool() | int() | float() | str() | None as constant):
                return lambda _: constant
            case ast.Name(id=name):
                return self.name(name)
            case ast.Attribute(value=array, attr="size"):
                return self.fact(array, "size")
            case ast.Subscript(value=ast.Attribute(value=array, attr="shape" | "strides" as attr)):
                extents, index = self.fact(array, attr), sub(node.slice)
                return lambda v: extents(v)[index(v)]
            case ast.UnaryOp(op=ast.Not()):
                operand = sub(node.operand)
                return lambda v: not operand(v)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                operand, sign = sub(node.operand), -1 if isinstance(node.op, ast.USub) else 1
                return lambda v: sign * _number(operand(v))
            case ast.BinOp(op=op) if type(op) in _ARITHMETIC:
                apply, left, right = _ARITHMETIC[type(op)], sub(node.left), sub(node.right)
                return lambda v: _number(apply(_number(left(v)), _number(right(v))))
            case ast.BoolOp():
                return _short_circuit([sub(n) for n in node.values], isinstance(node.op, ast.Or))
            case ast.IfExp():
                test, then, otherwise = sub(node.test), sub(node.body), sub(node.orelse)
                return lambda v: then(v) if test(v) else otherwise(v)
            case ast.Compare(
                ops=[ast.In() | ast.NotIn() as op],
                comparators=[ast.Tuple(elts=items) | ast.List(elts=items)],
            ):
                needle, options, wanted = sub(node.left), [*map(sub, items)], type(op) is ast.In
                return lambda v: (needle(v) in [option(v) for option in options]) is wanted
            case ast.Compare(ops=ops) if all(type(op) in _COMPARISONS for op in ops):
                terms = [sub(term) for term in (node.left, *node.comparators)]
                links = map(_comparison, ops, terms, terms[1:])
                return _short_circuit(list(links), stop_on=False)
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                return self.call(name, node.args, sub)
        raise self.refuse(
            f"`{ast.unparse(node):.80}` is not allowed.",
            "Use arithmetic, comparisons, x.shape[i], x.strides[i], x.size and "
            f"{', '.join(_USAGE)}.",
        )

    def name(self, name: str) -> Evaluator:
        known = [*self.parameters, *self.arguments, *DEVICE_NAMES]
        if name in known:
            return self.read(name)
        if name in _TOML_BOOLEANS:
            return lambda _: _TOML_BOOLEANS[name]
        raise self.refuse(f"unknown name {name!r}.", suggestion(name, known))

    def fact(self, array: ast.expr, what: str) -> Evaluator:
        name = ast.unparse(array)
        if name not in self.arguments:
            hint = suggestion(name, self.arguments) if self.arguments else "List it in `args`."
            raise self.refuse(f"{name!r:.80} is not an argument.", hint)
        return self.read(f"{name}.{what}")

    def read(self, name: str) -> Evaluator:
        self.reads.append(name)
        if name in self.known:
            return lambda _: self.known[name]
        return operator.itemgetter(self.keys.get(name, name))

    def call(
        self, name: str, args: list[ast.expr], sub: Callable[[ast.expr], Evaluator]
    ) -> Evaluator:
        if name not in _USAGE:
            raise self.refuse(f"unknown function {name!r}.", suggestion(name, _USAGE))
        if name == "ctype" and len(args) == 1:
            dtype = self.fact(args[0], "dtype")
            return lambda v: CType.of(dtype(v))
        if name == "aligned" and len(args) == 2:
            alignment, wanted = self.fact(args[0], "alignment"), sub(args[1])
            return lambda v: _number(alignment(v)) % _number(wanted(v)) == 0
        if name in _FUNCTIONS and len(args) in _FUNCTIONS[name][1]:
            return _application(_FUNCTIONS[name][0], [sub(arg) for arg in args])
        raise self.refuse("wrong number of arguments.", f"Write {_USAGE[name]}.")

    def refuse(self, cause: str, fix: str) -> RecipeError:
        return RecipeError(f"{self.place}: {cause}", fix)


@dataclass(frozen=True, slots=True)
class _Constant:
    value: Any

    def __call__(self, values: Any) -> Any:
        return self.value

    @property
    def is_number(self) -> bool:
        return type(self.value) is int and self.value.bit_length() <= MAX_BITS


def _application(function: Callable[..., Any], operands: list[Evaluator]) -> Evaluator:
    # Building a list of the operands would cost more than the arithmetic.
    match operands:
        case [a]:
            return lambda v: function(_number(a(v)))
        case [a, _Constant(value=constant, is_number=True)]:
            return lambda v: function(_number(a(v)), constant)
        case [a, b]:
            return lambda v: function(_number(a(v)), _number(b(v)))
    return lambda v: function(*[_number(operand(v)) for operand in operands])


def _comparison(op: ast.cmpop, left: Evaluator, right: Evaluator) -> Evaluator:
    compare = _COMPARISONS[type(op)]
    if isinstance(right, _Constant):
        constant = right.value
        return lambda v: compare(left(v), constant)
    return lambda v: compare(left(v), right(v))


def _short_circuit(operands: list[Evaluator], stop_on: bool) -> Evaluator:
    def evaluate(values: Values) -> Any:
        for operand in operands:
            if bool(result := operand(values)) is stop_on:
                break
        return result

    return evaluate if len(operands) > 1 else operands[0]
