"""Stand-ins for those classes of torch's C++ that start a device as they are constructed."""

from collections.abc import Callable
from typing import Any

from kbundle.capture.pytorch.placement import names_cuda


def stand_in(original: Any, on_cuda: Callable[..., Any], *, default: str) -> Any:
    """A class that passes for `original`, and calls `on_cuda` when its `device` is "cuda"."""

    def construct(cls: Any, *args: Any, **kwargs: Any) -> Any:
        by_id = len(args) > 2 or "stream_id" in kwargs
        device = args[0] if args else kwargs.get("device")
        if cls is not replacement:
            return original.__new__(cls, *args, **kwargs)
        if not by_id and names_cuda(default if device is None else device):
            return on_cuda(**{name: value for name, value in kwargs.items() if name != "device"})
        return original(*args, **kwargs)

    def is_subclass(cls: Any, other: Any) -> bool:
        return type.__subclasscheck__(original if cls is replacement else cls, other)

    checks = {
        "__subclasscheck__": is_subclass,
        "__instancecheck__": lambda cls, value: is_subclass(cls, type(value)),
    }
    metaclass = type("StandIn", (type(original),), checks)
    members = {"__new__": construct, "__module__": "torch"}
    replacement = metaclass(original.__name__, (original,), members)
    return replacement
