"""Sampling from a Llama with a static cache, for which transformers compiles the decoding step."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

config = LlamaConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to("cuda").eval()
prompt = torch.randint(3, 512, (1, 16), device="cuda")
print(model.generate(prompt, max_new_tokens=5, do_sample=True, cache_implementation="static"))
