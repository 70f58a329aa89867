"""The methods of `torch.Tensor` that say where a tensor is, move it, or show its values.

They are replaced on the class, so they also hold where torch lifts its modes: in hooks, inside its
own Python functions, and when called from C. A tensor with no block gets torch's own answers.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from kbundle.dryrun.errors import refuse
from kbundle.dryrun.imitation import memory
from kbundle.dryrun.imitation.placement import (
    CUDA,
    HOST,
    is_faking,
    names_cuda,
    parse_device,
    placed,
)
from kbundle.hooks.patching import patch

Method = Callable[..., Any]
REPLACED: set[Method] = set()
"""The methods that understand "cuda" by themselves."""

_Base = torch._C.TensorBase
_Tensor = torch.Tensor


def install() -> None:
    for name, answer in {"device": CUDA, "is_cuda": True, "is_cpu": False}.items():
        patch(_Tensor, **{name: property(_answering(getattr(_Base, name).__get__, answer))})
    patch(_Tensor, get_device=_answering(_Base.get_device, 0), data_ptr=_data_ptr)
    methods: dict[str, Method] = {
        "to": _to,
        "cuda": _cuda,
        "cpu": _cpu,
        "type": _type,
        "type_as": lambda self, other: _to(self, other),
        "new": _new,
        "pin_memory": _pin_memory,
        "is_pinned": _is_pinned,
        "record_stream": lambda self, stream: None,
        "numpy": _numpy,
        "tolist": _reading(_Base.tolist, "`tolist`"),
        "__repr__": _reading(_Tensor.__repr__, "printing a tensor"),
        "__reduce_ex__": _reading(_Tensor.__reduce_ex__, "saving a tensor"),
        "__dlpack__": _dlpack,
    }
    patch(_Tensor, **{n: _overridable(new, getattr(_Tensor, n)) for n, new in methods.items()})


def _answering(original: Method, answer: Any) -> Method:
    def query(self: Any) -> Any:
        return answer if memory.is_cuda(self) else original(self)

    REPLACED.add(query)
    return query


def _overridable(method: Method, original: Method) -> Method:
    """Subclasses and modes see the call first, as the program made it."""

    @functools.wraps(original)
    def replacement(self: Any, *args: Any, **kwargs: Any) -> Any:
        if has_torch_function_unary(self):
            return handle_torch_function(replacement, (self,), self, *args, **kwargs)
        return (original if is_faking() else method)(self, *args, **kwargs)

    REPLACED.add(replacement)
    return replacement


def _data_ptr(self: Any) -> Any:
    block = memory.block_of(self)
    if block is None or not block.cuda:
        return _Base.data_ptr(self)
    with torch._C.DisableTorchFunction():
        return block.address + self.storage_offset() * self.element_size() if self.numel() else 0


def _to(self: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    if (other := kwargs.pop("tensor", args[0] if args else None)) is not None:
        args = args[1:]
        if isinstance(other, _Tensor):
            args = (other.device, other.dtype, *args)
        else:
            args = (parse_device(other) if type(other) is int else other, *args)
    if len(flags := [arg for arg in args if isinstance(arg, bool)]) == 2:
        args, copy = args[:-1], flags[1]
    if kwargs.get("device") is not None:
        kwargs["device"] = parse_device(kwargs["device"])
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    source = memory.is_cuda(self)
    target = source if device is None else names_cuda(device)
    options = {} if layout is None else {"memory_format": layout}
    if source != target and _wraps_others(self):
        # It moves the tensors that it holds, and must be told where.
        where = {"device": CUDA if target else device, "dtype": dtype or self.dtype}
        return torch.ops.aten._to_copy.default(self, **where, **options)
    device = HOST if target else device
    moved = placed(target, _Base.to, self, device, dtype, copy=copy or source != target, **options)
    if source != target and moved.grad_fn is not None and not moved.is_meta:
        home = self.device
        moved.grad_fn.register_hook(lambda grads, _: (_moved_back(grads[0], home),))
    return moved


def _wraps_others(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not _Tensor.__torch_dispatch__


def _moved_back(gradient: Any, home: Any) -> Any:
    return None if gradient is None else gradient.to(home)


def _cuda(self: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    if not names_cuda(CUDA if device is None else device):
        raise RuntimeError("Invalid device, must be cuda device")
    return _to(self, CUDA, **options)


def _cpu(self: Any, **options: Any) -> Any:
    return _to(self, HOST, **options)


def _type(self: Any, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    if dtype is None:
        name = _Base.type(self)
        return name.replace("torch.", "torch.cuda.") if memory.is_cuda(self) else name
    if isinstance(dtype, torch.dtype):
        return _to(self, dtype, **options)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    kind = getattr(torch, name.rpartition(".")[2])
    dtype = torch.get_default_dtype() if kind is _Tensor else kind.dtype
    return _to(self, CUDA if ".cuda." in name else HOST, dtype, **options)


def _new(self: Any, *args: Any, device: Any = None) -> Any:
    if not memory.is_cuda(self):
        return placed(False, _Base.new, self, *args, device=device)
    return _to(placed(True, _Base.new, self, *args), CUDA)


def _pin_memory(self: Any, device: Any = None) -> Any:
    if memory.is_cuda(self):
        raise RuntimeError(f"cannot pin '{_type(self)}' only dense CPU tensors can be pinned")
    if not _is_pinned(self):
        memory.ensure_block(self := placed(False, self.clone)).pinned = True
    return self


def _is_pinned(self: Any, device: Any = None) -> bool:
    block = memory.block_of(self)
    return block is not None and block.pinned


def _numpy(self: Any, *, force: bool = False) -> Any:
    if memory.is_cuda(self) and not force:
        raise TypeError(
            "can't convert cuda:0 device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    memory.read(self, "`numpy`")
    return _Base.numpy(_cpu(self) if force else self, force=force)


def _dlpack(self: Any, *args: Any, original: Method = _Tensor.__dlpack__, **kwargs: Any) -> Any:
    if memory.is_cuda(self):
        refuse("hand a tensor to another library by DLPack")
    memory.read(self, "`__dlpack__`")
    return original(self, *args, **kwargs)


def _reading(original: Method, reader: str) -> Method:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        memory.read(self, reader)
        return original(self, *args, **kwargs)

    return method
