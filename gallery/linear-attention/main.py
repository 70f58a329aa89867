"""A retention layer of flash-linear-attention, forward and backward."""

import torch
from fla.layers import MultiScaleRetention

layer = MultiScaleRetention(hidden_size=128, num_heads=2).to("cuda", torch.bfloat16)
y, *_ = layer(torch.randn(2, 128, 128, device="cuda", dtype=torch.bfloat16))
y.sum().backward()
