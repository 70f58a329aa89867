"""A tiny kernel that counts as quack's, and reads a value in each way that Python offers."""

import os
from dataclasses import dataclass

import cutlass
from cutlass import cute

cache_scale = 2.0
STEP = cutlass.Float32(8.0)
_cache = {"offset": 1.0}


@dataclass
class Settings:
    shift: float = 3.0


SETTINGS = Settings()


def weight(default=4.0):
    return default


class Base:
    factor = 5.0

    def more(self):
        return 6.0


class Toy(Base):
    def __init__(self, threads):
        self.threads = threads

    @cute.jit
    def __call__(self, a: cute.Tensor):
        self.kernel(a).launch(grid=(1, 1, 1), block=(self.threads, 1, 1))

    @cute.kernel
    def kernel(self, a: cute.Tensor):
        from quack.late import BIAS, SCALE

        own = cache_scale + _cache["offset"] + SETTINGS.shift + weight() + self.factor + self.more()
        unseen = float(os.environ.get("UNSEEN", 0))
        room = cutlass.memory.get_smem_capacity_in_bytes("sm_90")
        a[0] = cute.math.rsqrt(a[0]) * min(own, 99.0) + (BIAS * SCALE + unseen + room) + STEP


def run(a, threads):
    fake = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (1,))
    cute.compile(Toy(threads), fake, options="--enable-tvm-ffi")(a)
