"""Implements the IR operations that have no side effects.

A result counts as real only where every GPU would produce the same bits.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy

from kbundle.dryrun.computing.ir import NotComputable, Operation, Type
from kbundle.dryrun.computing.values import (
    Value,
    dtype_of,
    from_bits,
    is_array,
    rounded,
    to_bits,
    unknown,
    unsigned,
    width_of,
)

Function = Callable[..., Any]

_COMPARISONS: dict[str, Function] = {
    "eq": numpy.equal,
    "ne": numpy.not_equal,
    "lt": numpy.less,
    "le": numpy.less_equal,
    "gt": numpy.greater,
    "ge": numpy.greater_equal,
}
_PURE = re.compile(r"(arith|math)\..*|ub\.poison|tt\.(fp_to_fp|precise_\w+|clampf|histogram)")
_FOREIGN = ("tt.extern_elementwise", "tt.elementwise_inline_asm")
_WRITES = re.compile(r"\b(st|atom|red|cp|multimem|call)\b")


def _signed(data: Any) -> Any:
    """Return `data` as signed integers. A true `i1` becomes -1."""
    return -data.astype(numpy.int8) if data.dtype == bool else data


def _as_unsigned(function: Function) -> Function:
    return lambda a, b: function(unsigned(a), unsigned(b)).astype(a.dtype)


def _high_half(a: Any, b: Any) -> Any:
    wide = numpy.uint64 if a.itemsize < 8 else object
    product = numpy.asarray(a).astype(wide) * numpy.asarray(b).astype(wide)
    return numpy.asarray(product >> 8 * a.itemsize, a.dtype)


_EXACT: dict[str, Function] = {
    "arith.addi": lambda a, b: a ^ b if a.dtype == bool else a + b,
    "arith.subi": lambda a, b: a ^ b if a.dtype == bool else a - b,
    "arith.muli": lambda a, b: a * b,
    "arith.xori": lambda a, b: a ^ b,
    "arith.minsi": lambda a, b: numpy.minimum(_signed(a), _signed(b)).astype(a.dtype),
    "arith.maxsi": lambda a, b: numpy.maximum(_signed(a), _signed(b)).astype(a.dtype),
    "arith.minui": _as_unsigned(numpy.minimum),
    "arith.maxui": _as_unsigned(numpy.maximum),
    "tt.mulhiui": _as_unsigned(_high_half),
    "math.absi": numpy.abs,
}
_DIVISIONS: dict[str, Function] = {
    "arith.divsi": lambda a, b: (a - numpy.fmod(a, b)) // b,
    "arith.remsi": numpy.fmod,
    "arith.divui": _as_unsigned(numpy.floor_divide),
    "arith.remui": _as_unsigned(numpy.remainder),
}
_SHIFTS: dict[str, Function] = {
    "arith.shli": numpy.left_shift,
    "arith.shrsi": numpy.right_shift,
    "arith.shrui": _as_unsigned(numpy.right_shift),
}
_UNROUNDED: dict[str, Function] = {
    "arith.negf": numpy.negative,
    "math.absf": numpy.abs,
    "arith.minnumf": numpy.fmin,
    "arith.maxnumf": numpy.fmax,
    "arith.minimumf": numpy.minimum,
    "arith.maximumf": numpy.maximum,
}
_SUMS: dict[str, Function] = {"arith.addf": numpy.add, "arith.subf": numpy.subtract}
_WHOLE: dict[str, Function] = {"math.floor": numpy.floor, "math.ceil": numpy.ceil}
_APPROXIMATE: dict[str, Function] = {
    "arith.divf": numpy.divide,
    "arith.remf": numpy.fmod,
    "math.fma": lambda a, b, c: a * b + c,
    "math.rsqrt": lambda a: 1 / numpy.sqrt(a),
    "tt.precise_divf": numpy.divide,
    "tt.precise_sqrt": numpy.sqrt,
    "tt.clampf": numpy.clip,
    **{f"math.{n}": getattr(numpy, n) for n in ("exp", "exp2", "log", "log2", "sin", "cos")},
    "math.sqrt": numpy.sqrt,
}


def function_for(operation: Operation, *, in_any_order: bool) -> Function:
    """Return a function that maps the operation's operands to its result, or list of results.

    Pass `in_any_order` inside a reduction or a scan, where the rounding of a sum depends on the
    order that the GPU chooses.
    """
    name, kind = operation.name, (operation.types or [Type((), "i1")])[-1]
    if name == "arith.constant":
        constant = Value(_constant(operation, kind))
        return lambda: constant
    if any(other.element.startswith("f8") for other in operation.types) and name != "arith.select":
        found = _moving(operation, kind)
    else:
        found = (
            _moving(operation, kind)
            or _on_integers(operation)
            or _on_floats(operation, kind, in_any_order)
            or _conversion(operation, kind)
        )
    if found:
        return found
    # Assembly with no operands, such as a wait for the previous kernel, has no address to write to.
    is_harmless = "pure = true" in operation.text or not operation.operands
    is_foreign = name in _FOREIGN and is_harmless and not _WRITES.search(operation.text)
    if not (is_foreign or _PURE.fullmatch(name)):
        raise NotComputable(f"it uses {name}")
    results = [unknown(kind) for kind in operation.types[-len(operation.results) :]]
    return lambda *_: results if len(results) > 1 else results[0]


def _constant(operation: Operation, kind: Type) -> Any:
    text = operation.text.partition(" : ")[0].strip().removeprefix("dense<").removesuffix(">")
    if text in ("true", "false"):
        data: Any = numpy.bool_(text == "true")
    elif kind.element.startswith("f8") and float(text) == 0:
        data = numpy.uint8(0x80 * text.startswith("-"))
    elif kind.element.startswith("f8"):
        raise NotComputable("it has a constant of 8 bits")
    elif kind.is_float and not text.startswith("0x"):
        data = rounded(numpy.float64(text), kind.element)
    else:
        bits = numpy.uint64(int(text, 0) % (1 << 64)).astype(f"u{width_of(kind.element)}")
        data = from_bits(bits, kind.element)
    return numpy.broadcast_to(data, kind.shape)[()]


def _moving(operation: Operation, kind: Type) -> Function | None:
    """Return the function for an operation that only moves elements or pointers, or else None."""
    shape, source = kind.shape, (operation.types or [kind])[0]
    match operation.name:
        case "tt.make_range":
            start, end = operation.number("start"), operation.number("end")
            return lambda: Value(numpy.arange(start, end, dtype=numpy.int32))
        case "tt.splat":
            return lambda a: Value(numpy.full(shape, a.data), a.made_up, a.origin)
        case "tt.broadcast":
            return lambda a: a.rearranged(lambda part: numpy.broadcast_to(part, shape))
        case "tt.expand_dims" | "tt.reshape" | "tt.unsplat":
            shape = () if operation.name == "tt.unsplat" else shape
            return lambda a: a.rearranged(lambda part: part.reshape(shape))
        case "tt.trans":
            order = [int(n) for n in re.findall(r"array<i32: (.*?)>", operation.text)[0].split(",")]
            return lambda a: a.rearranged(lambda part: part.transpose(order))
        case "tt.split":
            return lambda a: [a.rearranged(partial(numpy.take, indices=n, axis=-1)) for n in (0, 1)]
        case "tt.join" if not kind.is_pointer:
            return _join
        case "tt.gather" if not kind.is_pointer:
            return partial(_gather, operation.number("axis"))
        case "arith.select":
            return _select
        case "tt.addptr":
            width = numpy.int64(width_of(source.element))
            return lambda a, b: Value(a.data + b.data * width, a.made_up | b.made_up, a.origin)
        case "tt.ptr_to_int":
            return lambda a: Value(a.data, a.made_up)
        case "tt.int_to_ptr":
            return lambda a: Value(a.data, a.made_up, numpy.where(a.made_up, 0, a.data))
        case "tt.bitcast" if kind.is_pointer:
            return lambda a: a
        case "tt.bitcast" | "arith.bitcast":
            return _exact(lambda a: from_bits(to_bits(a, source.element), kind.element))
    return None


def _on_integers(operation: Operation) -> Function | None:
    name = operation.name
    if name in _EXACT:
        return _exact(_EXACT[name])
    if name in _DIVISIONS:
        return partial(_where_defined, _DIVISIONS[name], lambda b: b == 0)
    if name in _SHIFTS:
        return partial(_where_defined, _SHIFTS[name], lambda b: unsigned(b) >= 8 * b.itemsize)
    if name in ("arith.andi", "arith.ori"):
        return partial(_logical, name == "arith.ori")
    if name == "arith.cmpi":
        predicate = operation.words[0]
        compare, read = _COMPARISONS[predicate[-2:]], unsigned if predicate[0] == "u" else _signed
        return _exact(lambda a, b: compare(read(a), read(b)))
    return None


def _on_floats(operation: Operation, kind: Type, in_any_order: bool) -> Function | None:
    name, element = operation.name, kind.element
    if name == "arith.cmpf":
        return _exact(partial(_compare_floats, operation.words[0]))
    if name in _UNROUNDED:
        return partial(_float, _UNROUNDED[name], element, lambda *_: False)
    if name in _SUMS:
        return partial(_float, _SUMS[name], element, lambda *_: in_any_order)
    if name in _WHOLE:
        # A GPU may take a subnormal number for zero.
        return partial(_float, _WHOLE[name], element, lambda _, a: (a != 0) & (abs(a) < 2.0**-126))
    if name == "arith.mulf":
        differs = (lambda *_: True) if in_any_order else _is_rounded_product
        return partial(_float, numpy.multiply, element, differs)
    if name in _APPROXIMATE:
        return partial(_float, _APPROXIMATE[name], element, lambda *_: True)
    return None


def _conversion(operation: Operation, kind: Type) -> Function | None:
    name, element = operation.name.removeprefix("arith."), kind.element
    read: Function = unsigned if name in ("extui", "uitofp") else _signed
    if name == "trunci" and element == "i1":
        return _exact(lambda a: a & 1 != 0)
    if name in ("extsi", "extui", "trunci"):
        return _exact(lambda a: read(a).astype(dtype_of(element)))
    if name in ("extf", "truncf", "sitofp", "uitofp"):
        # NumPy reaches bfloat16 through float32, and so may round twice.
        def differs(_: Any, a: Any) -> Any:
            return element == "bf16" and read(a).astype(numpy.float32) != read(a)

        return partial(_float, read, element, differs)
    if name in ("fptosi", "fptoui") and element != "i1":
        dtype = numpy.dtype(f"{'i' if name == 'fptosi' else 'u'}{width_of(element)}")
        return partial(_to_integer, dtype, element)
    return None


def _exact(function: Function) -> Function:
    def apply(a: Value, b: Value | None = None) -> Value:
        if b is None:
            return Value(function(a.data), a.made_up)
        return Value(function(a.data, b.data), a.made_up | b.made_up)

    return apply


def _where_defined(function: Function, is_undefined: Function, a: Value, b: Value) -> Value:
    return Value(function(a.data, b.data), a.made_up | b.made_up | is_undefined(b.data))


def _logical(is_or: bool, a: Value, b: Value) -> Value:
    """Compute `and` or `or`.

    One real operand can decide the result although the other is made up, as a bounds check does in
    a mask.
    """
    made_up = a.made_up | b.made_up
    if made_up is not False and a.data.dtype == bool:
        made_up = made_up & (a.made_up | (a.data != is_or)) & (b.made_up | (b.data != is_or))
    return Value(a.data | b.data if is_or else a.data & b.data, made_up)


def _select(condition: Value, a: Value, b: Value) -> Value:
    made_up, origin = condition.made_up, None
    data = numpy.where(condition.data, a.data, b.data)
    if a.made_up is not False or b.made_up is not False:
        chosen = numpy.where(condition.data, a.made_up, b.made_up)
        made_up = numpy.broadcast_to(made_up | chosen, data.shape)
    if a.origin is not None:
        origin = numpy.where(condition.data, a.origin, b.origin)
        origin = numpy.where(condition.made_up & (a.origin != b.origin), 0, origin)
    return Value(data, made_up, origin)


def _join(a: Value, b: Value) -> Value:
    a, b = a.spread(a.data.shape), b.spread(b.data.shape)
    return Value(numpy.stack([a.data, b.data], -1), numpy.stack([a.made_up, b.made_up], -1))


def _gather(axis: int, source: Value, index: Value) -> Value:
    outside = (index.data < 0) | (index.data >= source.data.shape[axis])
    places = numpy.where(outside, 0, index.data)
    found = source.rearranged(lambda part: numpy.take_along_axis(part, places, axis))
    return Value(found.data, found.made_up | index.made_up | outside)


def _compare_floats(predicate: str, a: Any, b: Any) -> Any:
    unordered = numpy.isnan(a) | numpy.isnan(b)
    if predicate in ("ord", "uno"):
        return unordered == (predicate == "uno")
    holds = _COMPARISONS[predicate[1:]](a, b)
    return holds | unordered if predicate[0] == "u" else holds & ~unordered


def _float(function: Function, element: str, may_differ: Function, *operands: Value) -> Value:
    """Apply a floating-point function, and mark as made up what may differ on a GPU.

    That includes every NaN, since the GPU chooses its bits.
    """
    given = [operand.data for operand in operands]
    data = rounded(function(*given), element)
    made_up = may_differ(data, *given) | numpy.isnan(data)
    for operand in operands:
        made_up = made_up | operand.made_up
    return Value(data, made_up if is_array(made_up) else bool(made_up))


def _is_rounded_product(product: Any, a: Any, b: Any) -> Any:
    """Whether each product may have been rounded.

    A rounded product may differ on a GPU, where the compiler can fuse it into a sum and skip the
    rounding.
    """
    is_wide = (a.astype(numpy.float32) != a) | (b.astype(numpy.float32) != b)
    return is_wide | (a.astype(numpy.float64) * b.astype(numpy.float64) != product)


def _to_integer(dtype: Any, element: str, a: Value) -> Value:
    whole, limits = numpy.trunc(a.data.astype(numpy.float64)), numpy.iinfo(dtype)
    fits = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
    data = numpy.where(fits, whole, 0).astype(dtype).view(dtype_of(element))
    return Value(data, a.made_up | ~fits)
