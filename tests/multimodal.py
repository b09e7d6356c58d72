"""Tiny random multimodal checkpoints, and prompts with images for them and for transformers."""

import hashlib
import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from actors.protocol import Image
from cache.keys import block_keys
from tests.fakes import make_request
from tests.tiny import DEFAULTS

OPEN, CLOSE, IMAGE = 254, 255, 256  # Text should have only the tokens below these.

_VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
_VIT |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 2}
_TILED = {"vision_config": _VIT, "scale_factor": 2, "image_token_id": IMAGE, "pad_token_id": 0}
_TILED |= {"text_config": {"model_type": "llama"}}
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_QWEN = {"image_token_id": IMAGE, "vision_start_token_id": OPEN, "vision_end_token_id": CLOSE}
_QWEN_VIT = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
_QWEN_VIT |= {"patch_size": 2, "out_hidden_size": DEFAULTS["hidden_size"]}
_DEEPSTACK = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
_QWEN_TEXT = {"head_dim": 12, "rope_parameters": _MROPE}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_HYBRID |= {"head_dim": 24, "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}}
_WINDOWED = {"head_dim": 8, "sliding_window": 24}
_WINDOWED |= {"layer_types": ["sliding_attention", "full_attention"]}


def _qwen(text, vision):
    config = _QWEN | {"text_config": text, "vision_config": _QWEN_VIT | vision}
    size = {"shortest_edge": 64, "longest_edge": 640}
    return config, "Qwen2VL", {"patch_size": 2, "size": size}


# Each one's config, and the class and the settings of its image processor.
FAMILIES = {
    "idefics3": (_TILED, "Idefics3", _TILES),
    "smolvlm": (_TILED, "SmolVLM", _TILES),
    "gemma3": (
        {"text_config": _WINDOWED, "vision_config": _VIT, "mm_tokens_per_image": 16}
        | {"boi_token_index": OPEN, "eoi_token_index": CLOSE, "image_token_index": IMAGE},
        "Gemma3",
        {"size": {"height": 16, "width": 16}},
    ),
    "qwen3_vl": _qwen(_QWEN_TEXT, _DEEPSTACK),
    "qwen3_vl_moe": _qwen(_QWEN_TEXT | _EXPERTS, _DEEPSTACK),
    "qwen3_5": _qwen(_HYBRID, {"num_position_embeddings": 16}),
    "qwen2_5_vl": _qwen(
        {"rope_parameters": _MROPE}, {"window_size": 8, "fullatt_block_indexes": [1]}
    ),
}
_LLAMA4 = {"head_dim": 8, "intermediate_size_mlp": 24, "num_local_experts": 2}
_GEMMA4 = {"global_head_dim": 16, "vocab_size_per_layer_input": 257}
_GEMMA4 |= {"hidden_size_per_layer_input": 8, "pad_token_id": 0}
# Those whose images aren't served.
TEXT_ONLY = {
    "llava": {"text_config": {"model_type": "llama"}, "vision_config": _VIT},
    "mistral3": {"text_config": {"model_type": "mistral", "head_dim": 8}, "vision_config": _VIT},
    "llama4": {
        "text_config": _LLAMA4,
        "vision_config": _VIT
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    },
    "gemma4": {"text_config": _WINDOWED | _GEMMA4, "vision_config": _VIT | {"head_dim": 8}},
}


def save_tiny_multimodal(folder, family, seed=0, **text_overrides) -> Path:
    """Save a model of one of `FAMILIES` or `TEXT_ONLY`, with its image processor."""
    fields, processor, settings = FAMILIES.get(family) or (TEXT_ONLY[family], None, None)
    fields = fields | {"text_config": DEFAULTS | fields["text_config"] | text_overrides}
    config = AutoConfig.for_model(family, **json.loads(json.dumps(fields)))  # It changes them.
    model = AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():  # as `save_tiny_model` does
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            inputs = parameter[0].numel() if parameter.ndim > 3 else parameter.shape[-1]
            noise *= 1.5 * inputs**-0.5
        else:
            noise = 0.2 * noise + (0 if name.endswith("bias") else 1)
        parameter.data.copy_(noise)
    model.get_output_embeddings().weight.data[IMAGE] = 0  # so that no greedy answer has it
    model.save_pretrained(folder)
    if processor:
        getattr(transformers, f"{processor}ImageProcessorPil")(**settings).save_pretrained(folder)
    return Path(folder)


def picture(width=30, height=20, seed=0, format="PNG", **options) -> bytes:
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    PIL.Image.fromarray(noise).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


class Chat(NamedTuple):
    prompt: list[int]
    images: tuple[Image, ...]
    unsplit: tuple[tuple[int, int], ...]
    pixels: dict  # the output of transformers' image processor
    family: str

    def request(self, name, max_tokens=4, block_size=16, **more):
        """As `make_request`, with the images in it and in its keys."""
        more |= {"images": self.images, "unsplit": self.unsplit}
        request = make_request(name, self.prompt, max_tokens, block_size=block_size, **more)
        request.keys = block_keys(request.root, self.prompt, block_size, self.images)
        return request

    def inputs(self, output=()):
        """For transformers' model: the prompt, followed by `output`."""
        ids = torch.tensor([[*self.prompt, *output]])
        if not self.images or self.family in ("idefics3", "smolvlm"):
            return {"input_ids": ids, **self.pixels}
        kinds = "token_type_ids" if self.family == "gemma3" else "mm_token_type_ids"
        return {"input_ids": ids, kinds: (ids == IMAGE).long(), **self.pixels}


def make_chat(family, *parts) -> Chat:
    """Each part is a list of tokens, or an image's bytes."""

    def process(files):
        _, name, settings = FAMILIES[family]
        opened = [transformers.image_utils.load_image(PIL.Image.open(io.BytesIO(f))) for f in files]
        processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
        return dict(processor(opened, return_tensors="pt"))

    prompt, images = [], []
    for part in parts:
        if not isinstance(part, bytes):
            prompt += part
            continue
        own = process([part])
        if "image_grid_thw" in own:
            runs = [int(own["image_grid_thw"].prod()) // 4]
        else:
            runs = [16] * own["pixel_values"].shape[-4]
        start = len(prompt) + 1
        for run in runs:
            prompt += [OPEN, *[IMAGE] * run]
        images.append(Image(start, len(prompt), hashlib.sha256(part).digest(), part))
        prompt.append(CLOSE)
    pixels = process([each.data for each in images]) if images else {}
    pixels.pop("num_crops", None)
    unsplit = tuple(each[:2] for each in images if family == "gemma3")
    return Chat(prompt, tuple(images), unsplit, pixels, family)
