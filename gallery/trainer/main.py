"""Two compiled steps of transformers' Trainer, which logs its loss and saves a checkpoint."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

config = LlamaConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(512, (8, 64))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=2,
        logging_steps=1,
        per_device_train_batch_size=4,
        bf16=True,
        torch_compile=True,
    )
    Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows).train()
