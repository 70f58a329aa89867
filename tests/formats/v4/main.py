import sys

import toy

TEXT = """extern "C" __global__ void fill(float* x, int n) { x[threadIdx.x] = n + BLOCK; }"""
fill, X = toy.Kernel("fill", TEXT), 1 << 60


def step(block):
    return f"fill(X, 64, BLOCK={block})"


def clear(size):
    return TEXT.replace("fill", "clear")


toy.plan(step, block=32 if toy.pads(100, lambda pads: 2.0 - pads) else 64)(fill=fill, X=X)
toy.generate(clear, 16)(X)
if sys.argv[1:]:
    fill(X, 7, BLOCK=16)
