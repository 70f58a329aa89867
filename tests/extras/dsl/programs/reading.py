"""Runs `toy` as a module of quack's."""

import os
from importlib import import_module

import quack
import torch

quack.__path__.append("more")

from quack import toy  # noqa: E402

if __name__ == "__main__":
    if "UNPATCHED" not in os.environ:
        import_module("quack.late").SCALE = 2.0
    toy.run(torch.ones(1, device="cuda"), int(os.environ.get("THREADS", 1)))
