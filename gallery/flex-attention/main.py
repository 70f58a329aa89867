"""FlexAttention with a sliding window and a bias, forward and backward."""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def window(batch, head, query, key):
    return (query >= key) & (query - key < 128)


def by_distance(score, batch, head, query, key):
    return score + (key - query) / (head + 1)


mask = create_block_mask(window, None, None, 256, 256, device="cuda")
q, k, v = (
    torch.randn(1, 2, 256, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for _ in range(3)
)
torch.compile(flex_attention)(q, k, v, score_mod=by_distance, block_mask=mask).sum().backward()
