"""Tracks each look-up in torch's two graph caches, until its entry has been made or loaded."""

import os
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch._guards import CompileContext, TracingContext

from kbundle.jits.inductor import foreign, inputs, registered
from kbundle.jits.triton.naming import GENERATED
from kbundle.model.builds import Build
from kbundle.providers.captured.answers import Answers


@dataclass
class Lookup:
    build: Build
    """The graph's build, which is named after the function in which Dynamo began."""
    cause: str = "torch's caches are off"
    """Why the graph cannot be shipped or loaded, if that is known."""
    sizes: list[int] = field(default_factory=list)
    """The values of the graph's dynamic sizes in this call."""
    operators: Collection[str] = ()
    """The foreign operators whose fake functions are among the build's inputs."""
    unseen: str = ""
    """Why the graph cannot ship, if foreign code shapes it where no trace function can see."""
    has_foreign_code: bool = False
    """Whether any foreign code is registered with torch."""
    floats: list[str] | None = None
    """The floats that the shipped trace had to make constants, which made Dynamo start again."""
    is_traced: bool = False
    is_piece: bool = False
    """Whether this is one of the pieces into which DDP's buckets cut a graph."""
    held: list[Build] | None = None
    """A piece's builds, held back until it is known whether they may ship."""

    def learn(self, details: Any, pickler: Any) -> None:
        """Work out the build's inputs from the `details` that torch hashes with `pickler`."""
        modules = (m for m in details.gm.modules() if isinstance(m, torch.fx.GraphModule))
        nodes = [node for module in modules for node in module.graph.nodes]
        code, operators = registered.foreign_code(), registered.foreign_operators(nodes)
        found = inputs.labelled(details, pickler, nodes) | code | registered.changed_tables()
        for operator, calls in operators.items():
            found |= registered.operator_inputs(operator, calls)
            if hasattr(details, "aot_config") and registered.is_traced_into(operator, calls):
                self.unseen = f"tracing it runs the kernels of {operator.name()}"
        found |= {"its being a piece of DDP's": True} if self.is_piece else {}
        self.build, self.cause = Build.of(GENERATED, self.build.name, found, "Python"), ""
        self.operators, self.has_foreign_code = {*map(str, operators)}, bool(code)

    def ship(self, answers: Answers, build: Build) -> None:
        if self.held is None:
            made[build.key].append(build)
            answers.put(build)
        else:
            self.held.append(build)

    @contextmanager
    def watched(self, always: bool = False) -> Iterator[None]:
        def found(function: str) -> None:
            self.cause = f"making it runs {function}, which may read what no key covers"

        is_needed = not self.cause and (always or self.has_foreign_code)
        with foreign.watching(found, self.operators) if is_needed else nullcontext():
            yield


made: defaultdict[str, list[Build]] = defaultdict(list)
"""The builds that this process has recorded, by key. The keys of caches on disk are too weak."""
_names: dict[Any, str] = {}
_this_thread = threading.local()


def begin(cache: str = "AOTAutograd") -> Lookup:
    lookup = Lookup(Build(GENERATED, _current_name()))
    setattr(_this_thread, cache, (CompileContext.current_compile_id(), lookup))
    return lookup


def current(cache: str = "AOTAutograd") -> Lookup:
    """Return the look-up of this thread's compile, and begin one if torch made none."""
    compile_id, lookup = getattr(_this_thread, cache, (None, None))
    return lookup if lookup and compile_id == CompileContext.current_compile_id() else begin(cache)


def root_code(context: Any) -> CodeType | None:
    """Return the function in which Dynamo began to trace, passing over Dynamo's own wrappers."""
    traced = context.traced_code if context else []
    own = [code for code in traced if "_dynamo" not in code.co_filename]
    return next(iter(own or traced), None)


def _current_name() -> str:
    """Name the graph that is being compiled.

    The name is remembered, since a backward graph is compiled later, with no frame at hand.
    """
    compile_id, context = CompileContext.current_compile_id(), TracingContext.try_get()
    if code := root_code(context):
        stem = os.path.splitext(os.path.basename(code.co_filename))[0]
        _names[compile_id] = f"{stem}.{code.co_qualname.replace('<locals>.', '')}"
    return _names.get(compile_id, "a graph")
