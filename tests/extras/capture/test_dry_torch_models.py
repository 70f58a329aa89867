"""A real library's models in a dry run."""

import functools
import importlib.util
import resource

import pytest
import torch

from tests.extras.capture.scenarios import Group

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs transformers"
)
zeros = Group(zeros=True)


def llama(hidden, intermediate, layers, vocabulary):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        vocab_size=vocabulary,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    return LlamaForCausalLM(config)


@zeros
def test_eight_billion_parameters_train_in_under_two_gigabytes():
    with torch.device("cuda"):
        model = llama(4096, 14336, 32, 128256)
    assert model.num_parameters() > 8e9
    tokens = torch.randint(128256, (2, 2048), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        model(tokens, labels=tokens).loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    assert torch.cuda.max_memory_allocated() > 128e9
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20


@zeros
def test_a_saved_model_loads_onto_cuda_and_generates():
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    llama(256, 2048, 2, 512).save_pretrained("model")
    assert all(x.is_cuda for x in load_file("model/model.safetensors", device="cuda").values())
    load = functools.partial(AutoModelForCausalLM.from_pretrained, "model", use_kernels=False)
    models = [load(dtype=torch.bfloat16).to("cuda")]
    if importlib.util.find_spec("accelerate"):
        models += [load(device_map="cuda"), load(device_map="auto")]
    prompt = torch.tensor([[5, 6, 7]], device="cuda")
    for model in models:
        assert model.device == prompt.device
        for sample in (False, True):
            assert model.generate(prompt, max_new_tokens=3, do_sample=sample).shape == (1, 6)
    models[0].save_pretrained("again")
