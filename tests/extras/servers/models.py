"""Two-layer models of each kind, with a byte-level tokenizer. Nothing is downloaded."""

import json
import math
from pathlib import Path

_DENSE = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "hidden_act": "silu",
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "bos_token_id": 256,
    "eos_token_id": 256,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
CONFIGS = {
    "dense": _DENSE,
    "fp8": _DENSE
    | {
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }
    },
    "experts": _DENSE
    | _EXPERTS
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "norm_topk_prob": True},
    "hybrid": _DENSE
    | _EXPERTS
    | {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "shared_expert_intermediate_size": 256,
    },
    "32b": _DENSE
    | {
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": 151936,
        "tie_word_embeddings": False,
    },
}


def write(folder: Path, kind: str) -> Path:
    """All but the weights."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder.mkdir(parents=True, exist_ok=True)
    config, alphabet = CONFIGS[kind], sorted(pre_tokenizers.ByteLevel.alphabet())
    (folder / "config.json").write_text(json.dumps(config))
    words = [*alphabet, "<end>", *(f"w{n}" for n in range(config["vocab_size"] - 257))]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<end>",
        "chat_template": "{% for message in messages %}{{ message.content }}\n{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def add_weights(folder: Path) -> None:
    """A checkpoint of random numbers, with the names and shapes that transformers gives it."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    text = (folder / "config.json").read_text()
    config = AutoConfig.from_pretrained(folder)
    is_quantized = vars(config).pop("quantization_config", None)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    (folder / "config.json").write_text(text)
    if is_quantized:
        tensors = load_file(path := folder / "model.safetensors")
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
            blocks = [math.ceil(extent / 128) for extent in tensors[name].shape]
            tensors[f"{name}_scale_inv"] = torch.ones(blocks)
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
