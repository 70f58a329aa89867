"""Calls a dynamic graph with each shape that it is given, such as 4x12."""

import sys

import torch


@torch.compile(dynamic=True)
def masked(x, mask):
    return x.sin() + (x * mask).sum(1, keepdim=True)


for shape in ([*map(int, word.split("x"))] for word in sys.argv[1:]):
    masked(torch.empty(shape, device="cuda"), torch.empty(shape, device="cuda"))
