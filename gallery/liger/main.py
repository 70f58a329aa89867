"""A training step of a Llama whose norms, rotary embedding, MLP and loss are Liger's."""

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import AutoModelForCausalLM, LlamaConfig

apply_liger_kernel_to_llama()
config = LlamaConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to("cuda")
tokens = torch.randint(512, (2, 64), device="cuda")
model(tokens, labels=tokens).loss.backward()
