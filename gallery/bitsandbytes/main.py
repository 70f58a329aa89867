"""A compiled 4-bit layer and an 8-bit optimiser, whose own kernels come with the package."""

import bitsandbytes as bnb
import torch
from torch import nn

frozen = bnb.nn.Linear4bit(256, 256, compute_dtype=torch.bfloat16, quant_type="nf4")
model = nn.Sequential(nn.Linear(256, 256, dtype=torch.bfloat16), nn.GELU(), frozen).to("cuda")
optimizer = bnb.optim.Adam8bit(model[0].parameters())
model.compile()
for _ in range(2):
    model(torch.randn(16, 256, device="cuda", dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
