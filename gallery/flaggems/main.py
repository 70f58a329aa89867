"""FlagGems takes over torch's operators, some by kernels that it generates as it runs."""

import flag_gems
import torch
from flag_gems.utils.codegen_config_utils import get_codegen_config

# Triton 3.9 has no block pointers.
get_codegen_config().prefer_block_pointer = False

x = torch.randn(256, 256, device=flag_gems.device, dtype=torch.float16)
with flag_gems.use_gems():
    y = torch.mm(x + x, x)
    for _ in range(2):
        y = torch.nn.functional.gelu(torch.softmax(y, dim=-1))
        y.sum()
