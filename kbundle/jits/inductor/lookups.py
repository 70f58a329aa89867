"""What is known of each graph, from AOTAutograd's look-up until its backward has been compiled."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch._guards import CompileContext, TracingContext

UNCACHED = "torch's caches are off"


@dataclass
class Lookup:
    name: str
    """That of the function in which Dynamo began."""
    key: str | None = None
    """torch's, and a digest of what that leaves out."""
    cause: str = UNCACHED
    """Why it is traced, if it is."""
    is_traced: bool = False
    is_piece: bool = False
    """Whether it is one of those into which DDP's buckets cut a graph."""
    may_ship: bool | None = True
    """None until that is known."""
    waiting: list[Callable[[], None]] = field(default_factory=list)
    """What ships it then."""


by_key: dict[str, Lookup] = {}
"""By torch's own."""
_names: dict[Any, str] = {}
_this_thread = threading.local()


def begin() -> Lookup:
    _this_thread.latest = CompileContext.current_compile_id(), (lookup := Lookup(current_name()))
    return lookup


def current() -> Lookup:
    """That of this thread's compile, even if torch makes none."""
    compile_id, lookup = getattr(_this_thread, "latest", (None, None))
    return lookup if lookup and compile_id == CompileContext.current_compile_id() else begin()


def current_name() -> str:
    """A backward graph is compiled later, with no frame of the program's at hand."""
    compile_id, context = CompileContext.current_compile_id(), TracingContext.try_get()
    if compile_id not in _names and context and context.traced_code:
        own = (code for code in context.traced_code if "_dynamo" not in code.co_filename)
        code = next(own, context.traced_code[0])
        stem = os.path.splitext(os.path.basename(code.co_filename))[0]
        _names[compile_id] = f"{stem}.{code.co_qualname.replace('<locals>.', '')}"
    return _names.get(compile_id, "a graph")
