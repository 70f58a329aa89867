"""Guards the tensor methods that show values to the program without calling an operator."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kbundle.dryrun.values import sharing, tensors
from kbundle.dryrun.values.sharing import has_memory
from kbundle.hooks.patching import patch

_READERS = {
    "tolist": "`tolist`",
    "numpy": "`numpy`",
    "__repr__": "printing a tensor",
    "__reduce_ex__": "saving a tensor",
    "__dlpack__": "`__dlpack__`",
    "share_memory_": "`share_memory_`",
}


def install() -> None:
    patch(torch.Tensor, **{n: _reading(getattr(torch.Tensor, n), r) for n, r in _READERS.items()})
    patch(torch.nn.init, trunc_normal_=_drawing_once(torch.nn.init.trunc_normal_))


def _reading(original: Callable[..., Any], reader: str) -> Callable[..., Any]:
    exports = original in (torch.Tensor.__dlpack__, torch.Tensor.share_memory_)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Another library can get at device memory only through the stand-ins.
        if torch.compiler.is_dynamo_compiling() or (exports and self.is_cuda):
            return original(self, *args, **kwargs)
        show = functools.partial(original, _read(self, reader), *args, **kwargs)
        if (exports or reader == _READERS["numpy"]) and (
            storage := _host_storage(self)
        ) is not None:
            return sharing.lend(storage, show, permanently=exports)
        return show()

    return method


def _read(tensor: Any, reader: str) -> Any:
    with torch._C.DisableTorchFunction():
        if has_memory(tensor):
            tensors.read(tensor, reader)
            # torch's own copy to the host would be made up as a whole.
            if reader == _READERS["tolist"] and type(tensor) is torch.Tensor:
                return tensors.on_host(tensor).resolve_conj()
    return tensor


def _host_storage(tensor: Any) -> Any:
    """Return a tensor's storage if that is in host memory, or else None."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.is_cpu and has_memory(tensor) else None


def _drawing_once(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `trunc_normal_` so that it draws only once for a tensor that is made up.

    torch draws again until all values are in range, which would read a large tensor's made-up
    values.
    """

    @functools.wraps(original)
    def trunc_normal_(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if tensor.is_cuda:
            with torch.no_grad():
                if not (has_memory(tensor.zero_()) and tensors.is_real(tensor)):
                    return tensor.normal_()
        return original(tensor, *args, **kwargs)

    return trunc_normal_
