"""FlashAttention 4: a causal forward and backward pass, and a batch of uneven sequences."""

import torch
from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

q, k, v = (
    torch.ones(2, 256, 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for _ in range(3)
)
out, _ = flash_attn_func(q, k, v, causal=True)
out.sum().backward()

ends = torch.tensor([0, 100, 512], dtype=torch.int32, device="cuda")
packed = (each.detach().flatten(0, 1) for each in (q, k, v))
flash_attn_varlen_func(
    *packed, cu_seqlens_q=ends, cu_seqlens_k=ends, max_seqlen_q=412, max_seqlen_k=412
)
