"""A Llama on Liger-Kernel: a training step, and generation."""

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM

apply_liger_kernel_to_llama()
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=1024,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
model = LlamaForCausalLM(config).to("cuda", torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(3, 1024, (2, 64)).to("cuda")
model(input_ids=tokens, labels=tokens).loss.backward()
optimizer.step()
model.eval().generate(tokens[:1, :8], max_new_tokens=3, do_sample=False, pad_token_id=0)
