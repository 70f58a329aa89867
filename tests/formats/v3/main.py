import os
import sys

import toy

TEXT = """extern "C" __global__ void fill(float* x, int n) {
    static_assert(BLOCK < 1000, "too wide");
    __builtin_assume(n % N_MULTIPLE == 0);
    x[threadIdx.x] = n / 16 + BLOCK;
}"""
fill, X = toy.Kernel("fill", TEXT), 1 << 60

if os.environ.get("CLOCK"):
    from tests.double import Double

    Double.attach().on_launch = lambda launch: {32: 30, 64: 10}[launch.block[0]]
configs = [{"BLOCK": block} for block in (2000, 32, 64)]
toy.Tuned(fill, configs, lambda config: -config["BLOCK"])(1, X, 128)
if sys.argv[1:]:
    fill(X, 7, BLOCK=16)
