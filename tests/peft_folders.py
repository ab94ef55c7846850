"""A small random Llama with a real tokenizer, and adapters for it as PEFT saves them."""

import copy
import functools
import shutil

import peft
import torch
import transformers


@functools.cache
def _base():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        initializer_range=0.15,  # the default gives logits too flat to show a mistake
    )
    return transformers.LlamaForCausalLM(config).eval()


def adaptable():
    return {
        name: tuple(module.weight.shape)
        for name, module in _base().named_modules()
        if name.endswith("_proj")
    }


def save_base(folder, smollm):
    _base().save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm / name, folder / name)
    return folder


def save_adapter(folder, seed=0, dtype=torch.float32, **options):
    """Returns the adapted model. Both A and B are random, since a new adapter changes nothing."""
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(copy.deepcopy(_base()), config).eval()
    torch.manual_seed(seed)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(weight, std=0.15)
    model.to(dtype).save_pretrained(folder, save_embedding_layers=False)
    return model
