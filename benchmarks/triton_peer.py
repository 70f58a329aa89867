"""The baseline for a full call: RMSNorm in Triton, launched by Triton's own launcher."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver

import kbundle
from tests.extras.tensors import tensor_over


class Tensor(kbundle.Array):
    """An array that both launchers take."""

    __slots__ = ()

    @classmethod
    def like(cls, a: kbundle.Array) -> "Tensor":
        return cls(a.address, a.dtype, a.itemsize, a.shape, None, a.device, a)

    def data_ptr(self) -> int:
        return self.address


@triton.jit
def rmsnorm(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * cols + columns
    values = tl.load(x + offsets, mask=columns < cols, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / cols + eps)
    weights = tl.load(w + columns, mask=columns < cols)
    tl.store(y + offsets, values * scale * weights, mask=columns < cols)


def launcher() -> Any:
    """Triton gets its grid, device and stream for free, which can only flatter it."""
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_device_capability = lambda device: (9, 0)
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)
    return rmsnorm


def cuda_tensor(array: kbundle.Array) -> torch.Tensor:
    """A real CUDA tensor over the double's memory, which a CPU build of torch can hold."""
    torch.cuda._lazy_init = lambda: None
    torch._C._cuda_getCurrentRawStream = {0: 0}.__getitem__
    return tensor_over(array, getattr(torch, array.dtype), lambda flat: flat.view(array.shape))
