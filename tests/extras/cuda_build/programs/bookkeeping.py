"""Counts tokens on the device as a server does, and ends only if the counts are true."""

import gc

import torch
import triton
import triton.language as tl


@triton.jit
def append(table, lengths, limits, tokens, counts):
    row = tl.program_id(0)
    length = tl.load(lengths + row)
    if length >= tl.load(limits + row):
        tl.store(counts + row, 0)
        return
    history = tl.load(table + row).to(tl.pointer_type(tl.int64))
    tl.store(history + length, tl.load(tokens + row) + length)
    tl.store(lengths + row, length + 1)
    tl.store(counts + row, 1)


@triton.jit
def sample(logits, lengths, tokens):
    row = tl.program_id(0) % 2
    scores = tl.load(logits + tl.arange(0, 128)) * tl.load(lengths + row)
    tl.store(tokens + row, tl.argmax(scores, 0))


limits = torch.tensor([2, 3]).pin_memory()
histories = [torch.full((4,), -1, device="cuda") for _ in limits]
table = torch.tensor([history.data_ptr() for history in histories], device="cuda")
lengths, tokens, counts = (torch.full((2,), n, device="cuda") for n in (0, 7, 0))
gc.freeze()
seen = []
for _ in range(4):
    sample[(1 << 20,)](torch.empty(128, device="cuda"), lengths, tokens)
    append[(2,)](table, lengths, limits, tokens, counts)
    seen.append(counts.tolist())
assert seen == [[1, 1], [1, 1], [0, 1], [0, 0]], seen
assert lengths.tolist() == [2, 3]
append[(2,)](table, lengths, limits.add_(1), tokens, counts)
assert histories[1][3].item() == 3
