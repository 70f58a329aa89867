"""Eager and compiled launches of many kinds. The command line names the functions to call."""

import sys

import torch
import torch._inductor.config
import triton
import triton.language as tl
from torch._dynamo.utils import counters
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def scale(x, y, n, by, flags, unused, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(x + places, places < n) * by + flags[0]
    tl.store(y + places, tl.where(flags[1], scaled, 0), places < n)


@triton.jit
def square(source, y):
    tile, places = source.load([0, 0]), tl.arange(0, 128)
    tl.store(y + places[:, None] * 128 + places, tl.dot(tile, tile * 2))


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 256}, 8)], key=["n"])
@triton.jit
def shift(x, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + places, tl.load(x + places, places < n) + 1, places < n)


def shifted(x):
    shift[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x.numel())
    return x


def empty(*shape, device="cuda", **options):
    return torch.empty(shape, device=device, **options)


def eager(n=100):
    x, y = empty(512), empty(512)
    scale[(2, 3, 4)](x[4:], y[8:], n, 0.1, (1 << 40, True), None, 64, num_warps=2)
    with torch.cuda.stream(torch.cuda.Stream()):
        scale[(2,)](y, x, n, -2.0, (-7, False), None, 64, launch_pdl=True)
    tiles = empty(256, 128, dtype=torch.float16)
    square[(1,)](TensorDescriptor.from_tensor(tiles[128:], [128, 128]), empty(128, 128))
    shifted(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        shifted(x[:])
    graph.replay()


def compiled():
    @torch.compile
    def trained(x, bias):
        return (x + bias).softmax(-1)[1:]

    @torch.compile(dynamic=True)
    def with_own_kernel(x):
        scale_in_graph[(1,)](y := x.cos(), x.numel(), 3)
        return y

    trained(empty(24, 40, requires_grad=True), empty(40)).backward(empty(23, 40))
    with_own_kernel(empty(50))
    with_own_kernel(empty(60))


@triton.jit
def scale_in_graph(x, n, by):
    places = tl.arange(0, 64)
    tl.store(x + places, tl.load(x + places, places < n) * by, places < n)


def reduction(rows=50, columns=64):
    torch._dynamo.mark_dynamic(x := empty(rows, columns), 0)
    torch.compile(lambda x: (x * x).sum())(x)


def inexact():
    """These are never replayed, so only the generic code can serve them."""
    eager(n=1)
    reduction(300, 10)


def host_descriptors():
    if hasattr(torch._inductor.config.triton, "enable_host_side_tma"):
        switches = "triton.enable_host_side_tma", "triton.use_tensor_descriptor"
        options = dict.fromkeys([*switches, "assume_aligned_inputs"], True)
        torch.compile(lambda x: x.exp(), options=options)(empty(1024))


def one_rank():
    if hasattr(torch.compiler.config, "compile_on_one_rank"):
        function = torch.compile(lambda x: x.tanh())
        with torch.compiler.config.patch(compile_on_one_rank=True):
            for device in (0, 1, 0):
                with torch.cuda.device(device):
                    function(empty(64))


def first_in_capture():
    """Stock has one config for the sum, to which kbundle adds one with half the block.

    Stock gets past `shift` only if it has the winner on disk.
    """
    torch._dynamo.config.enable_aot_compile = True  # It is off by default in 2.11.
    x = empty(4096, 2048)
    function = torch.compile(lambda x: x.sum(-1), fullgraph=True).aot_compile(((x,), {}))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        shifted(function(x))
    graph.replay()


for name in sys.argv[1:]:
    globals()[name]()
print("cached graphs:", counters["aot_autograd"]["autograd_cache_hit"])
