"""Stand-ins for those classes of torch's C++ that start a device as they are constructed."""

from collections.abc import Callable
from typing import Any

import torch

from kbundle.dryrun.imitation.placement import names_cuda
from kbundle.hooks.patching import patch

_TENSOR_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"


def install() -> None:
    names = [f"{name}Tensor" for name in _TENSOR_TYPES.split()]
    patch(torch.cuda, **{name: _cuda_tensor_type(name) for name in names})
    set_on_host = torch._C._set_default_tensor_type

    def set_default_tensor_type(kind: Any) -> None:
        cuda = getattr(kind, "is_cuda", None) is True
        set_on_host(getattr(torch, kind.__name__) if cuda else kind)
        torch.set_default_device("cuda" if cuda else None)

    patch(torch._C, _set_default_tensor_type=set_default_tensor_type)


def _cuda_tensor_type(name: str) -> type:
    """`torch.cuda.FloatTensor` and its like."""
    on_host = getattr(torch, name)

    def is_instance(cls: type, value: Any) -> bool:
        return isinstance(value, on_host) and value.is_cuda

    def construct(cls: type, *args: Any, device: Any = None) -> Any:
        return torch.empty(0, dtype=on_host.dtype, device="cuda").new(*args)

    metaclass = type("TensorType", (type,), {"__instancecheck__": is_instance})
    members = {"__new__": construct, "__module__": "torch.cuda", "dtype": on_host.dtype}
    return metaclass(name, (), members | {"is_cuda": True})  # type: ignore[no-any-return]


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
