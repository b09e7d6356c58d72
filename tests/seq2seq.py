"""Tiny random encoder-decoders, requests for them, and transformers' answers."""

from functools import cache
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from actors.protocol import SamplingParams
from cluster.requests.encoder_input import for_encoder
from tests.fakes import make_request

T5 = {"d_model": 48, "d_kv": 16, "d_ff": 37, "num_heads": 4, "num_layers": 3}
T5 |= {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 2}
T5 |= {"n_positions": 512, "decoder_start_token_id": 0}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
BART = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": 512}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "pad_token_id": 1}
BART |= {"encoder_ffn_dim": 37, "decoder_ffn_dim": 37, "decoder_start_token_id": 2}
BART |= {"forced_eos_token_id": None, "tie_word_embeddings": False}
# So that an answer depends on its input and on positions, and doesn't just repeat itself.
GAINS = {"q_proj": 3, "embed_tokens": 7, "embed_positions": 7, "relative_attention_bias": 4}


def save_tiny_seq2seq(folder, family="t5", seed=0, **config_overrides) -> Path:
    """Save a model whose `model_type` is `family`. BART's answers start with a forced token."""
    fields = {"vocab_size": 257} | (T5 if "t5" in family else BART) | config_overrides
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(family, **fields))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            noise *= GAINS.get(name.split(".")[-2], 1) * parameter.shape[-1] ** -0.5
        else:
            noise = 0.2 * noise + (0 if name.endswith("bias") else 1)
        if parameter.requires_grad:  # Sinusoids aren't stored.
            parameter.data.copy_(noise)
    if family == "bart":
        model.generation_config.forced_bos_token_id = 0
    model.save_pretrained(folder)
    return Path(folder)


def seq2seq_request(name, tokens, info, max_tokens=4, **more):
    """A greedy one, unless `sampling` is given."""
    more = {"sampling": SamplingParams(temperature=0)} | more
    size = info.settings.block_size
    return for_encoder(make_request(name, tokens, max_tokens, block_size=size, **more), info)


@cache
def oracle(folder):
    return AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)


def greedy_answer(folder, tokens, count, **options):
    """Without the tokens that start every answer. It goes on past the end token."""
    model = oracle(folder)
    forced = model.generation_config.forced_bos_token_id is not None
    options = {"do_sample": False, "eos_token_id": None} | options
    answer = model.generate(torch.tensor([tokens]), max_new_tokens=count + forced, **options)
    return answer[0, 1 + forced :].tolist()
