"""Reads from Triton's `CompiledKernel` what a launcher needs to know."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kbundle.binaries.cubin import Cubin, ParameterSlot
from kbundle.compiler.python.parameters import with_parameters
from kbundle.compiler.triton.writes import unwritten_arguments
from kbundle.model.code import Function, Module, Parameter
from kbundle.model.dtypes import DTYPES, dtype_named
from kbundle.model.specializations import nested

_DESCRIPTOR = re.compile(r"tensordesc\w*<([^[>]*)\[([^]]*)\](?:.*input_rank=(\d+))?")


def describe_compiled(compiled: Any, signature: Mapping[str, Any]) -> tuple[Module, Function]:
    """Return a compiled kernel's module and function. `signature` is that of its `ASTSource`."""
    facts, source = compiled.metadata, compiled.src
    cubin = Cubin(compiled.asm["cubin"])
    slots = cubin.parameter_slots(facts.name)
    parameters: list[Parameter] = []
    for path, kind in nested([signature.get(name) for name in source.fn.arg_names]):
        if any(path[:length] in source.constants for length in range(1, len(path) + 1)):
            continue
        if descriptor := _DESCRIPTOR.match(kind):
            mapped = bool(getattr(facts, "tensordesc_meta", None))
            parameters += map(_parameter, _expanded(descriptor, mapped, slots[len(parameters) :]))
        elif kind != "constexpr":
            multiple = dict(source.attrs.get(path, ())).get("tt.divisibility", 1)
            parameters.append(replace(_parameter(kind), multiple_of=multiple))
    # Gluon has no `ttir`, and Triton keeps no text at all under TRITON_STORE_BINARY_ONLY.
    ir = compiled.asm.get("ttir") or compiled.asm.get("ttgir") or ""
    for index in unwritten_arguments(ir, len(parameters)):
        if parameters[index].kind != "scalar":
            parameters[index] = replace(parameters[index], const=True)
    for size in (facts.global_scratch_size, facts.profile_scratch_size):
        parameters.append(Parameter("scratch", "*i8", 0, 8, scratch=size))
    function = replace(
        with_parameters(cubin.function(facts.name, ()), slots, parameters),
        block=(32 * facts.num_warps, 1, 1),
        cluster=(facts.num_ctas, 1, 1) if facts.num_ctas > 1 else None,
        dynamic_shared=facts.shared,
        grid_scale=facts.num_ctas,
    )
    return Module(compiled.asm["cubin"], cubin.cuda), function


def _expanded(descriptor: re.Match[str], mapped: bool, slots: Sequence[ParameterSlot]) -> list[str]:
    """Return the types that a host descriptor is passed as. Its shape and strides come last."""
    element, block, input_rank = descriptor.groups()
    rank = int(input_rank or block.count(",") + 1)
    extents = ["i32"] * rank + ["i64"] * rank
    if mapped:
        return ["nvTmaDesc", *extents]
    # Releases differ in how many flags follow the first shape and strides.
    flags = [slot.size for slot in slots[1 + 2 * rank :]].index(4)
    return [f"*{element}", *["i64"] * 2 * rank, *["u1"] * flags, *extents]


def _parameter(kind: str) -> Parameter:
    if kind == "nvTmaDesc":
        return Parameter("tensormap", kind, 0, 128)
    if kind[0] == "*":
        return Parameter("pointer", kind, 0, 8, dtype_named(kind[1:].removeprefix("k")))
    dtype = dtype_named(kind)
    return Parameter("scalar", kind, 0, DTYPES[dtype].size if dtype else 1, dtype)
