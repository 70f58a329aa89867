"""quack's RMSNorm, after whatever change the environment asks for."""

import os

import quack
import torch

exec(os.environ.get("CHANGE", ""))
rows = int(os.environ.get("ROWS", 64))
out = quack.rmsnorm(torch.ones(rows, 1024, device="cuda"), torch.ones(1024, device="cuda"))
