"""Tiny random models, saved as real checkpoints without any download."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

DEFAULTS = {
    "vocab_size": 257,
    "hidden_size": 48,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
FAMILY_DEFAULTS = {"qwen3": {"head_dim": 8}}

# If a process's first `cos` runs on several threads, MKL now and then gets it wrong by 1e-4.
torch.ones(1).cos()


def save_tiny_model(folder, family="llama", seed=0, **config_overrides) -> Path:
    """Save a model whose `model_type` is `family`. The override `dtype` is the stored type."""
    fields = DEFAULTS | FAMILY_DEFAULTS.get(family, {}) | config_overrides
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    randomize(model, seed).save_pretrained(folder)
    return Path(folder)


def randomize(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    # The usual initialization is so faint that output ignores context, and biases and gains start
    # at values that would hide their being skipped.
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            noise *= 1.5 * parameter.shape[-1] ** -0.5
        else:
            noise = 0.2 * noise + (0 if name.endswith("bias") else 1)
        if name.endswith("A_log"):  # or a recurrent state would be forgotten within a few tokens
            noise -= 5
        parameter.data.copy_(noise)
    return model


def save_tiny_adapter(folder, model_folder, seed=0, **config):
    """Save a LoRA adapter that changes the output. Returns PEFT's model with it."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    fields = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | config
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    model = get_peft_model(base, LoraConfig(**fields)).eval()
    model.save_pretrained(folder)
    return model
