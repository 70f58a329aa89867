"""FlagGems takes over torch's operators, some by kernels that it generates as it runs."""

import flag_gems
import torch

x = torch.randn(256, 256, device=flag_gems.device, dtype=torch.float16)
with flag_gems.use_gems():
    y = torch.softmax(torch.mm(x + x, x), dim=-1)
    torch.nn.functional.gelu(y).sum()
