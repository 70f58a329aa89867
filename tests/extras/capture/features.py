"""A program that launches Triton kernels in every way there is. It has no torch."""

import threading
from typing import NamedTuple

import triton
import triton.language as tl
from buffers import Buffer
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor

HOPPER = triton.runtime.driver.active.get_current_target().arch >= 90
SCALE = tl.constexpr(3)
events = []


@triton.jit
def double(x):
    return x * 2 + SCALE


@triton.jit
def plain(x, y, n, bias=None, factor=1.5, BLOCK: tl.constexpr = 64, FINISH: tl.constexpr = None):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n) * factor
    if bias is not None:
        values += tl.load(bias + offsets)
    if FINISH is not None:
        values = FINISH(values)
    tl.store(y + offsets, values, mask=offsets < n)


class Pair(NamedTuple):
    pointer: Buffer
    count: int


@triton.jit
def grouped(pair, shape, flag, wide: tl.int64, half: tl.bfloat16, small: tl.int8, T: tl.constexpr):
    tl.store(pair.pointer + pair.count, (shape[0] * shape[1] + flag + wide + half + small).to(T))


def closure(step):
    STEP = tl.constexpr(step)

    @triton.jit
    def stepping(x):
        tl.store(x, tl.load(x) + STEP)

    return stepping


def only_fitting(configs, named, **_):
    return [config for config in configs if config.kwargs["BLOCK"] <= named["n"]]


def bench(call, quantiles):
    call()
    return [1.0] * len(quantiles)


@triton.autotune(
    [
        triton.Config({"BLOCK": 512}),
        triton.Config({"BLOCK": 32}, pre_hook=lambda _: events.append("config hook")),
        triton.Config({"BLOCK": 64}, num_warps=2),
        triton.Config({"BLOCK": 128}, num_warps=1),
    ],
    key=["n"],
    prune_configs_by={"early_config_prune": only_fitting},
    reset_to_zero=["x"],
    do_bench=bench,
)
@triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})
@triton.jit
def tuned(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(BLOCK != 128)
    offsets = tl.arange(0, BLOCK)
    tl.atomic_add(x + offsets, 1.0, mask=(offsets < n) | EVEN)


@triton.jit
def described(source, destination, n):
    tile = source.load([tl.program_id(0) * 32, 0])
    own = tl.make_tensor_descriptor(destination, [n, 64], [64, 1], [32, 32])
    own.store([0, 0], tile)


@gluon.jit
def low_level(x, LAYOUT: gl.constexpr):
    offsets = gl.arange(0, 128, layout=LAYOUT)
    gl.store(x + offsets, gl.load(x + offsets) + 1)


class Matrix(Buffer):
    def stride(self):
        return self.shape[1], 1

    def element_size(self):
        return 2


x, y = Buffer(), Buffer()
for _ in range(2):
    plain[(4,)](x, y, 256)
    plain[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]), 2)](x, y=y, n=1000, BLOCK=128)
    plain[[1, 1, 3]](Buffer(offset=4), y, 1, Buffer(), 1e40, FINISH=double, num_warps=2)
    plain.run(x, y, 256, grid=(0,), warmup=False)
    grouped[(1,)](Pair(x, 16), (1, 5), True, 2**40, 1.2345, 300, tl.float16)
    tuned[(1,)](x, 200)
    low_level[(1,)](x, gl.BlockedLayout([1], [32], [4], [0]))
for step in (1, 2):
    closure(step)[(1,)](x)
thread = threading.Thread(target=lambda: plain[(2,)](x, y, 2**33, launch_cooperative_grid=True))
thread.start()
thread.join()
if HOPPER:
    plain[(3,)](x, y, 4096, BLOCK=1024, num_ctas=2, launch_pdl=True)

triton.set_allocator(lambda size, alignment, stream: events.append(size) or Buffer())
source = TensorDescriptor.from_tensor(Matrix(tl.float16), [32, 32])
described[(2,)](source, Buffer(tl.float16), 64)

warm = plain.warmup(x, y, 64, BLOCK=256, grid=(1,))
warm._init_handles()
events.append(
    (warm.name, warm.n_regs, warm.n_spills, warm.metadata.shared, warm.metadata.num_warps)
)
warm[(5, 1, 1)](x, y, 64, None, 1.5, 256, None)

knobs = triton.knobs.runtime
knobs.launch_enter_hook.add(lambda about: events.append(("enter", about.get()["name"])))
knobs.launch_exit_hook.add(lambda about: events.append("exit"))
knobs.jit_post_compile_hook = lambda **about: events.append(("compiled", about["fn"].name))
plain.add_pre_run_hook(lambda *args, **kwargs: events.append(args[2]))
plain[(4,)](x, y, 256)
plain[(4,)](x, y, 256, BLOCK=16)
# The benchmark runs it once for each config, and finding the shipped ones runs it again.
result = [event for event in events if event != "config hook"], "config hook" in events
