"""A step through quack's RMSNorm, softmax and cross-entropy, and its autotuned GEMM."""

import quack
import torch
from quack.gemm_interface import gemm

x = torch.ones(64, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
weight = torch.ones(1024, device="cuda", requires_grad=True)
targets = torch.zeros(64, device="cuda", dtype=torch.int64)
quack.cross_entropy(quack.softmax(quack.rmsnorm(x, weight)), targets).backward()
gemm(x.detach(), x.detach().T)
