"""Compiles graphs of several kinds, and writes how often each hit torch's two caches."""

import errno
import json
import os
import sys
from pathlib import Path

import formula
import torch
from torch._dynamo.utils import counters

made = {}
if "full" in sys.argv:
    # The first file that Inductor writes finds the disk full.
    rename, full = Path.rename, iter([OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))])

    def rename_unless_full(*args, **kwargs):
        if error := next(full, None):
            raise error
        return rename(*args, **kwargs)

    Path.rename = rename_unless_full


def call(function, *args, **options):
    counters.clear()
    result = torch.compile(function, **options)(*args)
    if result.requires_grad and function is not unfinished:
        result.sum().backward()
    hits = counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]
    made[function.__name__] = hits


def trained(x):
    return x.softmax(-1)  # A private remark.


def dynamic(x):
    return x.cos() if x.shape[0] > 8 else x.sin()


def custom(x):
    return formula.twice(x).exp()


def normed(x):
    return norm(x)


def unfinished(x):
    return x.sigmoid()


def traced(x):
    return x.tanh()


if "load" in sys.argv:
    torch.compiler.load_cache_artifacts(Path("artifacts").read_bytes())
rows = 96 if "other" in sys.argv else 64
call(trained, torch.ones(64, 64, device="cuda", requires_grad=True))
call(dynamic, torch.ones(rows, 32, device="cuda"), dynamic=True)
call(custom, torch.ones(64, device="cuda", requires_grad=True))
norm = torch.nn.LayerNorm(32, elementwise_affine=False)
call(normed, torch.ones(rows, 32, device="cuda"), dynamic=True)
call(unfinished, torch.ones(64, device="cuda", requires_grad=True))
with torch._functorch.config.patch(enable_autograd_cache=False):
    call(traced, torch.ones(64, device="cuda"))
if "save" in sys.argv:
    Path("artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
Path("made.json").write_text(json.dumps(made))
