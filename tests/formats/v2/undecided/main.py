import torch

torch.compile(torch.relu)(torch.ones(64, device="cuda"))
