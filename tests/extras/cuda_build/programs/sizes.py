"""Calls dynamic graphs with each number of rows that it is given."""

import sys

import torch


def in_order(x):
    """Inductor splits this sum in two if its first call has many rows."""
    return x.sin(), x.sum()


def in_reverse(x):
    return x.cos(), x.amax()


def trained(x, weight):
    return (x * weight).softmax(-1)


sizes = [*map(int, sys.argv[1:])]
weight = torch.nn.Parameter(torch.ones(8, device="cuda"))
for rows, other_rows in zip(sizes, reversed(sizes), strict=True):
    torch.compile(in_order, dynamic=True)(torch.empty(rows, device="cuda"))
    torch.compile(in_reverse, dynamic=True)(torch.empty(other_rows, device="cuda"))
    table = torch.empty(rows, 8, device="cuda")
    torch.compile(trained, dynamic=True)(table, weight).backward(table)
