"""What is known of each look-up in torch's two caches, until its entry has been made or loaded."""

import os
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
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
    """It is named by the function in which Dynamo began."""
    cause: str = "torch's caches are off"
    """Why it cannot be shipped or loaded, if that is known."""
    sizes: list[int] = field(default_factory=list)
    """What its dynamic sizes are in this call."""
    operators: Collection[str] = ()
    """The foreign ones whose fake functions its inputs cover."""
    unseen: str = ""
    """The cause, if foreign code will shape it even though none is seen to run."""
    is_suspect: bool = False
    """Whether any foreign code is registered with torch."""
    floats: list[str] | None = None
    """Those that its trace found must be constants, whereupon Dynamo began again."""
    is_traced: bool = False
    is_piece: bool = False
    """Whether it is one of those into which DDP's buckets cut a graph."""
    held: list[Build] | None = None
    """Its builds, while it is not known whether they may ship."""

    def learn(self, details: Any, pickler: Any) -> None:
        """From what torch hashes."""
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
        self.operators, self.is_suspect = {*map(str, operators)}, bool(code)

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

        is_needed = not self.cause and (always or self.is_suspect)
        with foreign.watching(found, self.operators) if is_needed else nullcontext():
            yield


made: defaultdict[str, list[Build]] = defaultdict(list)
"""What this process has recorded, by key. It trusts no cache on disk, whose keys are too weak."""
_names: dict[Any, str] = {}
_this_thread = threading.local()


def begin(cache: str = "AOTAutograd") -> Lookup:
    lookup = Lookup(Build(GENERATED, _current_name()))
    setattr(_this_thread, cache, (CompileContext.current_compile_id(), lookup))
    return lookup


def current(cache: str = "AOTAutograd") -> Lookup:
    """That of this thread's compile, even if torch makes none."""
    compile_id, lookup = getattr(_this_thread, cache, (None, None))
    return lookup if lookup and compile_id == CompileContext.current_compile_id() else begin(cache)


def _current_name() -> str:
    """A backward graph is compiled later, with no frame of the program's at hand."""
    compile_id, context = CompileContext.current_compile_id(), TracingContext.try_get()
    if context and context.traced_code:
        own = (code for code in context.traced_code if "_dynamo" not in code.co_filename)
        code = next(own, context.traced_code[0])
        stem = os.path.splitext(os.path.basename(code.co_filename))[0]
        _names[compile_id] = f"{stem}.{code.co_qualname.replace('<locals>.', '')}"
    return _names.get(compile_id, "a graph")
