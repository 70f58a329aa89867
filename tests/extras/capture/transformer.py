"""A Llama under torch.compile, on a padded batch."""

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=2,
    use_cache=False,
)
model = torch.compile(LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval(), fullgraph=True)
tokens = torch.randint(3, 512, (2, 60)).to("cuda")


def step():
    with torch.no_grad():
        return model(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits


if __name__ == "__main__":
    CachingAutotuner.bench = lambda *args, **kwargs: 1.0
    result = tuple(step().shape)
