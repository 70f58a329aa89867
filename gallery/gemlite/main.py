"""A linear layer with 4-bit weights, at the batch sizes of decoding and of a prompt."""

import torch
from gemlite import DType, GemLiteLinear

WIDTH, GROUP = 1024, 128

layer = GemLiteLinear(
    4,
    group_size=GROUP,
    in_features=WIDTH,
    out_features=WIDTH,
    input_dtype=DType.FP16,
    output_dtype=DType.FP16,
)
weights = torch.randint(16, (WIDTH, WIDTH), device="cuda", dtype=torch.uint8)
scales = torch.rand(WIDTH * WIDTH // GROUP, 1, device="cuda", dtype=torch.float16)
layer.pack(weights, scales, zeros=scales * 8, bias=None)
for batch in (1, 1, 16, 128):
    layer(torch.randn(batch, WIDTH, device="cuda", dtype=torch.float16))
