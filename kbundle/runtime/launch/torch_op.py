"""Wraps a kernel as a PyTorch custom op."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from kbundle.model.candidates import Value, encode
from kbundle.model.code import Function, Parameter
from kbundle.model.errors import KernelMissingError, UsageError, suggestion
from kbundle.model.rules import Rules
from kbundle.runtime.devices.current import is_dry_run
from kbundle.runtime.launch.resolver import Resolver

NAMESPACE = "kbundle"
_taken: Counter[str] = Counter()


def torch_op(
    launch: Callable[..., None],
    resolver: Resolver,
    rules: Rules,
    pinned: Mapping[str, Value],
    mutates: Sequence[str] | None,
) -> Any:
    if not rules.args:
        raise UsageError(f"{rules.name}: an op's arguments need names.", "List them in `args`.")
    parameters = _parameters(resolver, rules, pinned)
    tensors = [n for n, each in parameters.items() if {p.kind for p in each} <= {"pointer", "none"}]
    if mutates is None:
        mutates = [name for name in tensors if any(map(_is_written, parameters[name]))]
    mutates = [mutates] if isinstance(mutates, str) else list(mutates)
    for name in mutates:
        if name not in tensors:
            hint = suggestion(name, tensors)
            raise UsageError(f"{rules.name}: mutates has {name!r}, which is no pointer.", hint)
    if not mutates:
        raise UsageError(
            f"{rules.name} writes no argument, so a compiler would drop its op.",
            "Name what it writes in `mutates`.",
        )
    types = dict.fromkeys(tensors, "Tensor?")
    types |= {name: f"Tensor(a{index}!)?" for index, name in enumerate(mutates)}
    declared = (f"{types.get(n) or _scalar(rules, n, each)} {n}" for n, each in parameters.items())

    def on_placeholders(*args: Any) -> None:
        if is_dry_run() and not is_tracing(args):
            launch(*args)

    op = torch.library.custom_op(
        _name(resolver.catalog.name, rules.name, *map(str, pinned.values())),
        lambda *args: launch(*args),
        mutates_args=mutates,
        schema=f"({', '.join(declared)}) -> ()",
    )
    op.register_fake(on_placeholders)
    return op


def is_tracing(args: Sequence[Any]) -> bool:
    """Whether a call with meta or fake tensors comes from torch's tracing, not from the program."""
    sizes = [size for x in args for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
    symbolic = any(isinstance(size, torch.SymInt | torch.SymFloat) for size in sizes)
    return bool(symbolic or torch.compiler.is_compiling())


def _parameters(
    resolver: Resolver, rules: Rules, pinned: Mapping[str, Value]
) -> dict[str, list[Parameter]]:
    """Return the parameter that each argument fills, for each combination of `params`."""
    functions = [f for source in resolver.chain() for f in _functions(source, rules.name, pinned)]
    if not functions:
        raise KernelMissingError(
            f"{resolver.catalog.label} has no {rules.name} to make an op of.",
            "Launch it in a workload or add it to `keep`, then run `kbundle ship`.",
        )
    visible = ([p for p in function.parameters if p.takes_argument] for function in functions)
    return {name: list(each) for name, *each in zip(rules.args, *visible, strict=False)}


def _functions(source: Resolver, kernel: str, pinned: Mapping[str, Value]) -> Iterator[Function]:
    """Yield only one function for each combination of `params`, since `jit` must compile each."""
    catalog = source.catalog
    if (family := catalog.family(kernel)) is None:
        return
    rules = family.rules
    for combination in range(rules.params.size):
        values = rules.params.values(combination)
        if all(encode(pinned.get(name, value)) == encode(value) for name, value in values.items()):
            variants = (
                catalog.variant(kernel, target, ordinal)
                for target in rules.targets
                for ordinal in catalog.ordinals(kernel, target, rules.span(combination))
            )
            if variant := next(filter(None, variants), None):
                yield variant.function


def _is_written(parameter: Parameter) -> bool:
    return parameter.kind == "pointer" and not parameter.const


def _scalar(rules: Rules, name: str, parameters: list[Parameter]) -> str:
    if any(parameter.kind == "untyped" for parameter in parameters):
        raise UsageError(
            f"{rules.name}: an op needs the type of argument {name!r}.", "Add a `signature`."
        )
    if odd := [p for p in parameters if p.kind not in ("scalar", "none")]:
        raise UsageError(
            f"{rules.name}: an op cannot take argument {name!r}, a `{odd[0].type}`.",
            "Build it inside a torch.library.custom_op of your own.",
        )
    dtypes = {p.dtype or "" for p in parameters if p.kind == "scalar"}
    kind = "SymInt" if all("int" in dtype for dtype in dtypes) else "Scalar"
    return kind + "?" * any(p.kind == "none" for p in parameters)


def _name(*parts: str) -> str:
    """Return an op's name. It is the same in each run, since an exported graph refers to it."""
    name = re.sub(r"\W+", "_", "_".join(parts), flags=re.ASCII).strip("_")
    name = f"_{name}" if not name[:1].isalpha() else name
    _taken[name] += 1
    return f"{NAMESPACE}::{name}" + (f"__{_taken[name]}" if _taken[name] > 1 else "")
