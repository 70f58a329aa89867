"""The Python behind a graph's own operators and tensor classes, which torch's keys leave out.

Their backward formulas and shape rules are traced into the graph, so an edit must not go unseen.
"""

import inspect
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import decomposition, lowering
from torch._library import custom_ops, simple_registry

from kbundle.jits.inductor.reach import FORMULAS, is_covered, reached
from kbundle.jits.triton.tools import content_of
from kbundle.model.encoding import digest

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLACE = re.compile(r"(/\S+\.py):\d+")


class Unseen(Exception):
    """Code that no key can cover is traced into the graph."""


def code_outside_the_key(graph: Any, inputs: list[Any]) -> str:
    """A digest of the files that define them, and of all that their formulas reach.

    It is empty if all are torch's. Raises Unseen.
    """
    modules = (module for module in graph.modules() if isinstance(module, torch.fx.GraphModule))
    operators = {op for each in modules for node in each.graph.nodes for op in _own(node.target)}
    files = {file for operator in operators for file in _files_of(operator)}
    classes = {
        base for value in inputs if isinstance(value, torch.Tensor) for base in type(value).__mro__
    }
    files |= {
        _file(vars(base).get(n))
        for base in classes
        for n in ("__torch_dispatch__", "__torch_function__")
    }
    contents = sorted(filter(None, (content_of(f) for f in files if not f.startswith(_TORCH))))
    defined = (custom_ops.OPDEFS.get(operator.name()) for operator in operators)
    contents += reached([*filter(None, defined), *_foreign_rules()])
    return f"/{digest(contents)[:16]}" if contents else ""


def _own(target: Any) -> list[Any]:
    """The overloads that a node may mean, if they are not ATen's."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return [op for name in target.overloads() for op in _own(getattr(target, name))]
    is_operator = isinstance(target, torch._ops.OpOverload)
    return [target] if is_operator and target.namespace not in ("aten", "prims") else []


def _files_of(operator: Any) -> Iterator[str]:
    places = _PLACE.findall(registered := torch._C._dispatch_dump(name := operator.name()))
    # The dispatcher knows where such a kernel's library was made, and not where the kernel is.
    if any(not place.startswith(_TORCH) for place in places) and "CompositeImplicit" in registered:
        raise Unseen(f"{name} is composite, and torch does not say where its Python is")
    fake = simple_registry.singleton.find(name).fake_impl.kernel
    yield from (*places, *_PLACE.findall(f"{fake and fake.source}"))
    defined = custom_ops.OPDEFS.get(name)
    yield from (_file(getattr(defined, part, None)) for part in ("_init_fn", *FORMULAS))


def _foreign_rules() -> list[Any]:
    """The decompositions and lowerings that a program has given Inductor."""
    rules = (*decomposition.decompositions.values(), *lowering.lowerings.values())
    return [rule for rule in rules if not is_covered(getattr(rule, "__module__", "torch"))]


def _file(function: Any) -> str:
    code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)
    return str(code.co_filename) if code else ""
