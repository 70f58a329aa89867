"""Lets the pieces into which DDP's buckets cut a graph be shipped, which torch never caches.

torch wants each piece's outputs as they are compiled, to trace the next on them, and a cached piece
cannot give those. But if a piece was not compiled, torch runs it on fake tensors. That does as well
wherever both ways give the same strides, so only such a piece ships.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._dynamo import utils
from torch._guards import TracingContext
from torch.utils._pytree import tree_leaves

from kbundle.hooks.patching import patch
from kbundle.jits.inductor import lookups
from kbundle.providers.captured.answers import Answers, Mode

_installed: list[bool] = []


def install(answers: Answers) -> None:
    compiler = sys.modules["torch._dynamo.backends.distributed"].SubmodCompiler
    stock_compile, stock_run = compiler.compile_submod, compiler.run_node

    def compile_submod(*args: Any, **kwargs: Any) -> Any:
        lookups.begin()
        compiled = stock_compile(*args, **kwargs)
        if (lookup := lookups.current()).is_piece and not lookup.is_traced:
            # By this count, torch tells whether the piece was compiled.
            utils.counters["aot_autograd"]["total"] -= 1
        return compiled

    def run_node(self: Any, node: Any) -> Any:
        if node.op != "call_module" or answers.mode is not Mode.RECORD:
            return stock_run(self, node)
        piece, (args, _) = self.fetch_attr(str(node.target)), self.fetch_args_kwargs_from_env(node)
        outputs = stock_run(self, node)
        if (lookup := lookups.current()).is_piece:
            held, lookup.held = lookup.held or [], None
            if _layouts(outputs) != _layouts(_on_fakes(piece, args, self.fake_mode)):
                lookup.cause = "DDP cuts it where Inductor changes an output's strides"
                held = [lookup.build.failing(lookup.cause)]
            for build in held:
                lookup.ship(answers, build)
        return outputs

    patch(compiler, compile_submod=compile_submod, run_node=run_node)
    _installed.append(True)


@contextmanager
def cacheable(lookup: lookups.Lookup) -> Iterator[None]:
    """Let torch make a cache key for a piece within the block, which it would otherwise refuse."""
    context = TracingContext.try_get()
    if not (_installed and context and context.fakify_first_call):
        yield
        return
    lookup.is_piece, lookup.held = True, []
    with mock.patch.object(context, "fakify_first_call", False):
        yield


def _on_fakes(piece: Any, args: Any, mode: Any) -> Any:
    def fake(value: Any) -> Any:
        is_real = isinstance(value, torch.Tensor) and not torch._subclasses.fake_tensor.is_fake(
            value
        )
        return utils.to_fake_tensor(value, mode) if is_real else value

    copy, fakes = utils.deepcopy_to_fake_tensor(piece, mode), [*map(fake, args)]
    with mode, mock.patch.object(mode, "allow_non_fake_inputs", True):
        return copy(*fakes)


def _layouts(outputs: Any) -> list[str]:
    tensors = (leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor))
    return [
        f"{t.dtype} {t.shape} {t.stride()} {t.storage_offset()} {t.requires_grad}" for t in tensors
    ]
