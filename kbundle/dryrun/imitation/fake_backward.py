"""Autograd's engine for fake "cuda" tensors, since torch's own asks the GPU for streams.

It runs torch's own nodes, in the order that torch's engine does, so the same graph is traced.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq

from kbundle.dryrun.errors import refuse
from kbundle.dryrun.imitation.placement import is_faking
from kbundle.hooks.patching import patch


def install() -> None:
    stock = torch.autograd._engine_run_backward

    def run_backward(
        outputs: Any, seeds: Any, keep: bool, create_graph: bool, inputs: Any, *rest: Any, **kw: Any
    ) -> Any:
        if not is_faking():
            return stock(outputs, seeds, keep, create_graph, inputs, *rest, **kw)
        if kw["accumulate_grad"]:
            refuse("trace `backward` inside a compiled function")
        with torch.set_grad_enabled(create_graph):
            return gradients(outputs, seeds, inputs)

    patch(torch.autograd, _engine_run_backward=run_backward)


def gradients(outputs: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """As `torch.autograd.grad`, with None for an input that is not used."""
    received: defaultdict[Any, dict[int, Any]] = defaultdict(dict)
    roots, wanted = list(map(_edge, outputs)), list(map(_edge, inputs))
    for (node, place), seed in zip(roots, seeds, strict=True):
        _add(received[node], place, _fit(node, place, seed))
    ready, waiting = _dependencies([node for node, _ in roots])
    while ready:
        ready.remove(node := max(ready, key=lambda item: item._sequence_nr()))
        if not node.next_functions:
            continue
        results = _apply(node, received[node])
        edges = [(*edge, grad) for edge, grad in zip(node.next_functions, results, strict=True)]
        # torch fits all of a node's results before it adds any.
        fitted = [(n, place, _fit(n, place, grad)) for n, place, grad in edges if n is not None]
        for following, place, grad in fitted:
            _add(received[following], place, grad)
            waiting[following] -= 1
            if not waiting[following]:
                ready.append(following)
    return tuple(received[node].get(place) for node, place in wanted)


def _edge(tensor: Any) -> tuple[Any, int]:
    if isinstance(tensor, torch.Tensor):
        tensor = torch.autograd.graph.get_gradient_edge(tensor)
    return tensor.node, tensor.output_nr


def _dependencies(roots: list[Any]) -> tuple[list[Any], Counter[Any]]:
    """The nodes that can run at once, and how many results each other one waits for."""
    waiting: Counter[Any] = Counter()
    nodes, seen = list(dict.fromkeys(roots)), set(roots)
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None:
                waiting[following] += 1
                if following not in seen:
                    seen.add(following)
                    nodes.append(following)
    return [node for node in nodes if not waiting[node]], waiting


def _apply(node: Any, received: dict[int, Any]) -> Sequence[Any]:
    """One result for each of the node's edges."""
    grads = [received.get(place) for place in range(len(node._input_metadata))]
    if not isinstance(node, BackwardCFunction):
        return _as_tuple(node(*grads))
    device = next((grad.device for grad in received.values()), None)
    for place, expected in enumerate(node._input_metadata):
        if grads[place] is None and expected.dtype.is_floating_point:
            grads[place] = torch.zeros(expected.shape, dtype=expected.dtype, device=device)
    # A `Function` gives a result for every argument, and has edges only for tensors.
    results = zip(_as_tuple(node.apply(*grads)), node.needs_input_grad, strict=False)
    needed = (result for result, is_needed in results if is_needed)
    return [None if following is None else next(needed) for following, _ in node.next_functions]


def _as_tuple(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple) else (results,)


def _fit(node: Any, place: int, grad: Any) -> Any:
    """Undo the broadcasting and promotion of the forward pass."""
    if grad is None:
        return None
    expected = node._input_metadata[place]
    if not guard_or_false(sym_eq(tuple(grad.shape), tuple(expected.shape))):
        grad = grad.sum_to_size(expected.shape)
    return grad if grad.dtype == expected.dtype else grad.to(expected.dtype)


def _add(received: dict[int, Any], place: int, grad: Any) -> None:
    if grad is not None:
        received[place] = received[place] + grad if place in received else grad
