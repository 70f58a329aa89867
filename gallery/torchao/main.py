"""Compiled inference in int8 and int4, and a training step in float8."""

import torch
from torch import nn
from torchao.float8 import convert_to_float8_training
from torchao.quantization import (
    Int4WeightOnlyConfig,
    Int8DynamicActivationInt8WeightConfig,
    quantize_,
)


def layer():
    return nn.Sequential(nn.Linear(1024, 256, bias=False), nn.GELU()).to("cuda", torch.bfloat16)


x = torch.randn(32, 1024, device="cuda", dtype=torch.bfloat16)
int4 = Int4WeightOnlyConfig(group_size=32, int4_packing_format="tile_packed_to_4d")
for config in (Int8DynamicActivationInt8WeightConfig(), int4):
    quantize_(model := layer(), config)
    with torch.no_grad():
        torch.compile(model)(x)
torch.compile(convert_to_float8_training(layer()))(x).sum().backward()
