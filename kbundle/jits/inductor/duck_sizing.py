"""Keeps Dynamo from taking two sizes for one, where the shipped graph tells them apart.

Under `dynamic=True`, Dynamo gives one symbol to all the sizes that are equal in the call that it
traces. torch calls this *duck sizing*. A first batch of 8 texts of 8 tokens would therefore get a
graph for square batches, with other kernels than the shipped graph, which serves that batch too.

So a replay records which sizes shared a symbol, and production lets only those share one. That is
always right, since a graph with more symbols assumes less.
"""

from dataclasses import replace
from json import loads
from typing import Any

from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kbundle.hooks.patching import patch
from kbundle.jits.triton.naming import GENERATED
from kbundle.model.builds import Build
from kbundle.model.encoding import compact, digest
from kbundle.providers.captured.answers import Answers

_NAME = "the symbols of dynamic graphs"


def install(answers: Answers) -> None:
    stock = ShapeEnv.create_symbol

    def create_symbol(self: Any, val: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        usual = self.val_to_var
        if type(val) is int and val in usual and (graphs := _shipped_with(answers, source.name)):
            allowed = [
                symbol
                for name, symbol in self.source_to_var.items()
                if self.backed_var_to_val.get(symbol) == val
                and any(symbols.get(name) == symbols[source.name] for symbols in graphs)
            ]
            self.val_to_var = {val: allowed[0]} if allowed else {}
        try:
            return stock(self, val, source, *args, **kwargs)
        finally:
            self.val_to_var = usual

    patch(ShapeEnv, create_symbol=create_symbol)


def keep(answers: Answers, shape_env: Any) -> None:
    """Record the symbol of each size of the graph that was just compiled, if it was duck sized."""
    if shape_env.val_to_var and (function := _traced_function()):
        symbols = {name: str(symbol) for name, symbol in shape_env.source_to_var.items()}
        variant = digest(symbols)[:16]
        build = replace(function, variant=variant).giving(variant, answer=compact(symbols))
        answers.keep_hints(build)


def _shipped_with(answers: Answers, size: str) -> list[dict[str, str]]:
    """Return the symbols of each shipped graph of the traced function that has this size."""
    function = _traced_function()
    builds = answers.shipped_hints(function) if function else ()
    return [symbols for build in builds if size in (symbols := loads(build.read("answer")))]


def _traced_function() -> Build | None:
    """Identify the function by its name. A wrong match can cause a miss, but no wrong code."""
    if (context := TracingContext.try_get()) and context.traced_code:
        return Build(GENERATED, _NAME, digest(context.traced_code[0].co_qualname))
    return None
