"""A training step of a Llama on Liger-Kernel: of 8B parameters, or under torchrun, of 70B."""

import os

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM


def llama(hidden: int, intermediate: int, layers: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 128,
        num_key_value_heads=8,
    )
    return LlamaForCausalLM(config).bfloat16()


apply_liger_kernel_to_llama()
if "LOCAL_RANK" in os.environ:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    with torch.device("meta"):
        model = llama(8192, 28672, 80)
    for module in (*model.model.layers, model):
        fully_shard(module)
    model.to_empty(device="cuda")
else:
    with torch.device("cuda"):
        model = llama(4096, 14336, 32)
tokens = torch.randint(128256, (1, 2048), device="cuda")
model(input_ids=tokens, labels=tokens).loss.backward()
torch.optim.AdamW(model.parameters()).step()
