"""A compiled Mixtral, whose router sends each token to two of four experts."""

import torch
from transformers import AutoModelForCausalLM, MixtralConfig

config = MixtralConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    num_local_experts=4,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to("cuda")
with torch.no_grad():
    torch.compile(model)(torch.randint(512, (2, 64), device="cuda"), use_cache=False)
