"""A tiny random model behind the real tokenizer, for what doesn't depend on the model."""

import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.loads import VOCABULARY
from cluster.config import Settings

LAYERS, WIDTH = 4, 128
WHOLE_VOCABULARY = 49_152  # which text and grammars need


def save_model(folder: Path, vocabulary: int = VOCABULARY) -> None:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": WIDTH // 16, "num_key_value_heads": 1}
    config = AutoConfig.for_model(
        "llama", vocab_size=vocabulary, max_position_embeddings=8192, **sizes, **heads
    )
    config.initializer_range = 0.15  # With the usual 0.02, the output would ignore its context.
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(Settings().source().fetch() / name, folder)
