"""Two denoising steps of a compiled UNet."""

import torch
from diffusers import DDIMScheduler, UNet2DModel

unet = UNet2DModel(
    sample_size=16,
    block_out_channels=(32,),
    layers_per_block=1,
    down_block_types=("DownBlock2D",),
    up_block_types=("UpBlock2D",),
)
unet = torch.compile(unet.to("cuda", torch.float16, memory_format=torch.channels_last).eval())
scheduler = DDIMScheduler()
scheduler.set_timesteps(2)
image = torch.randn(1, 3, 16, 16, device="cuda", dtype=torch.float16)
with torch.no_grad():
    for step in scheduler.timesteps:
        image = scheduler.step(unet(image, step.to("cuda")).sample, step, image).prev_sample
