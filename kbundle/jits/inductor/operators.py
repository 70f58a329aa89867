"""The Python behind a graph's own operators and tensor classes, which torch's keys leave out.

Their backward formulas and shape rules are traced into the graph, so an edit must not go unseen.
"""

import inspect
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._library import custom_ops, simple_registry

from kbundle.jits.triton.tools import content_of
from kbundle.model.encoding import digest

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLACE = re.compile(r"(/\S+\.py):\d+")
_FORMULAS = ("_init_fn", "_abstract_fn", "_backward_fn", "_setup_context_fn")


def code_outside_the_key(graph: Any, inputs: list[Any]) -> str:
    """A digest of the files that define them. Empty if all are torch's."""
    modules = (module for module in graph.modules() if isinstance(module, torch.fx.GraphModule))
    targets = {node.target for module in modules for node in module.graph.nodes}
    files = {file for target in targets for file in _of_operator(target)}
    classes = {
        base for value in inputs if isinstance(value, torch.Tensor) for base in type(value).__mro__
    }
    files |= {
        _file(vars(base).get(n))
        for base in classes
        for n in ("__torch_dispatch__", "__torch_function__")
    }
    contents = sorted(filter(None, (content_of(f) for f in files if not f.startswith(_TORCH))))
    return f"/{digest(contents)[:16]}" if contents else ""


def _of_operator(target: Any) -> Iterator[str]:
    if isinstance(target, torch._ops.OpOverloadPacket):
        for overload in target.overloads():
            yield from _of_operator(getattr(target, overload))
    elif isinstance(target, torch._ops.OpOverload) and target.namespace not in ("aten", "prims"):
        fake = simple_registry.singleton.find(name := target.name()).fake_impl.kernel
        yield from _PLACE.findall(f"{torch._C._dispatch_dump(name)} {fake and fake.source}")
        yield from (_file(getattr(custom_ops.OPDEFS.get(name), part, None)) for part in _FORMULAS)


def _file(function: Any) -> str:
    code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)
    return str(code.co_filename) if code else ""
