"""quack's RMSNorm."""

import os

import quack
import torch

rows = int(os.environ.get("ROWS", 64))
out = quack.rmsnorm(torch.ones(rows, 1024, device="cuda"), torch.ones(1024, device="cuda"))
