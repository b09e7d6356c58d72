"""Multimodal models without weights: transformers' processors over a tokenizer of bytes."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from actors.config import export_tokenizer
from actors.models.pixels import describe_vision
from cluster.text.tokenizer import ServedModel, Tokenizer
from tests.fakes import make_model

MARKS = ["<turn>", "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
MARKS += ["<start_of_image>", "<image_soft_token>", "<end_of_image>", "<row_1_col_1>"]
MARKS += ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
GEMMAS = {"boi_token": MARKS[5], "image_token": MARKS[6], "eoi_token": MARKS[7]}
QWENS = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ 'IMAGE' if p.type == 'image' else p.text | trim }}{% endfor %}{% endif %}{{ '\n' }}"
    "{% endfor %}<turn>assistant"
)
_TILES = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 28}}
_PATCHES = {"patch_size": 4, "size": {"shortest_edge": 500, "longest_edge": 9000}}
# The model's type, its processors' classes, the image processor's settings, and what is written.
FAMILIES = {
    "idefics3": ("idefics3", "Idefics3", "Idefics3", _TILES, "<image>"),
    "unresized": ("idefics3", "Idefics3", "Idefics3", _TILES | {"do_resize": False}, "<image>"),
    "whole": (
        "idefics3",
        "Idefics3",
        "Idefics3",
        _TILES | {"do_image_splitting": False},
        "<image>",
    ),
    "gemma3": ("gemma3", "Gemma3", "Gemma3", {"size": {"height": 8, "width": 8}}, MARKS[5]),
    "qwen3_vl": ("qwen3_vl", "Qwen3VL", "Qwen2VL", _PATCHES, QWENS),
    "qwen2_5_vl": ("qwen2_5_vl", "Qwen2_5_VL", "Qwen2VL", _PATCHES | {"patch_size": 7}, QWENS),
}


class Pair(NamedTuple):
    model: ServedModel
    processor: transformers.ProcessorMixin


def _tokenizer(family):
    """Two newlines merge, so an image's own can join those beside it."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
    backend = Backend(models.BPE({p: n for n, p in enumerate(pieces)}, [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(MARKS)
    named = GEMMAS if family == "gemma3" else {}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=named
    )


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    @cache
    def make(family, template=None, **options):
        kind, outer, inner, settings, written = FAMILIES[family]
        folder, tokenizer = tmp_path_factory.mktemp(family), _tokenizer(family)
        tokenizer.chat_template = own = TEMPLATE.replace("IMAGE", written)
        tokenizer.save_pretrained(folder)
        images = getattr(transformers, f"{inner}ImageProcessorPil")(**settings)
        images.save_pretrained(folder)
        id, lengths = tokenizer.convert_tokens_to_ids, {}
        if kind == "gemma3":
            fields = {f"{name}_index": id(mark) for name, mark in GEMMAS.items()}
            fields["mm_tokens_per_image"] = lengths["image_seq_length"] = 40
        elif kind == "idefics3":
            fields = {"image_token_id": id("<image>"), "vision_config": {"patch_size": 7}}
            lengths["image_seq_len"] = 4
        else:
            fields = {"image_token_id": id("<|image_pad|>")}
        vision = describe_vision(folder, transformers.AutoConfig.for_model(kind, **fields))
        info = replace(make_model(49_152, max_model_len=16_000, kv_blocks=1000), vision=vision)
        # Qwen's would want a video processor, which needs torchvision.
        with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
            theirs = getattr(transformers, f"{outer}Processor")
            processor = theirs(images, tokenizer, chat_template=own, **lengths)
        ours = Tokenizer(export_tokenizer(folder), template, **options)
        return Pair(ServedModel(info, ours), processor)

    return make


@pytest.fixture
def served(pair):
    return pair("gemma3").model
