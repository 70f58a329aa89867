import cutlass
import torch
from cutlass import cute


@cute.kernel
def nothing():
    pass


@cute.jit
def launch(threads: cutlass.Constexpr):
    nothing().launch(grid=(1, 1, 1), block=(threads, 1, 1))


launch(32)
cute.compile(launch, 64)
shapes = (2048, 2047), (2047, 2048)
torch.compile(torch.mm)(*(torch.ones(shape, device="cuda").half() for shape in shapes))
