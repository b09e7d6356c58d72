"""Finds transformers' class for a model, and hooks into its attention. It needs no weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AttentionInterface,
    AutoConfig,
)

from actors.models.interface import AttentionShape
from actors.models.support import MULTIMODAL, NOT_A_DECODER, has_vision, unsupported

NO_INTERFACE = "it doesn't go through transformers' AttentionInterface"
IMPLEMENTATION = "warmfront"
ATTENTION_OPTIONS = {
    "softcap": "attention soft-capping",
    "s_aux": "attention sinks",
    "alibi": "ALiBi",
    "position_bias": "a position bias in attention",
}

# Not every model hands its keyword arguments down to attention, so the step travels beside them.
_attention: ContextVar[Callable[..., Tensor]] = ContextVar("attention")
AttentionInterface.register(
    IMPLEMENTATION, lambda *args, **options: (_attention.get()(*args, **options), None)
)


def model_class(folder: Path) -> tuple[Any, Any]:
    """And the config to build it from."""
    given = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text = given.get_text_config()
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        if type(given) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise unsupported(given, NOT_A_DECODER if text is given else MULTIMODAL)
    for each in given, text:  # or transformers would want its own kernels
        vars(each).pop("quantization_config", None)
    if has_vision(given) and type(given) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(given)], given
    theirs: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(
        type(given), MODEL_FOR_CAUSAL_LM_MAPPING[type(text)]
    )
    return theirs, text if theirs.config_class is type(text) else given


@contextmanager
def attending(attend: Callable[..., Tensor]) -> Iterator[None]:
    """Put `attend` in the place of each layer's attention."""
    previous = _attention.set(attend)
    try:
        yield
    finally:
        _attention.reset(previous)


def run(modules: Any, outputs: Tensor, **inputs: Any) -> Tensor:
    """The logits of the rows `outputs`."""
    logits: Tensor = modules(**inputs, logits_to_keep=outputs, use_cache=False).logits[0]
    return logits if len(logits) == len(outputs) else logits[outputs]


def take_over_attention(modules: Any, tokens: Tensor) -> AttentionShape:
    """Watch what the layers ask of attention, since configs have no common names for it."""
    config = modules.config.get_text_config()
    shapes: list[tuple[int, int, int]] = []

    def watch(
        module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> Tensor:
        if not getattr(module, "is_causal", True):
            raise unsupported(config, NOT_A_DECODER)
        for option, feature in ATTENTION_OPTIONS.items():
            if options.get(option) is not None:
                raise unsupported(config, f"it uses {feature}")
        if key.shape != value.shape:
            raise unsupported(config, "its keys and values differ in size")
        shapes.append((query.shape[1], key.shape[1], key.shape[3]))
        return torch.zeros_like(query).transpose(1, 2).contiguous()

    # A vision tower keeps its own attention.
    parts = [key for key in modules.config.sub_configs if getattr(modules.config, key) is config]
    modules.set_attn_implementation(dict.fromkeys(parts or [""], IMPLEMENTATION))
    rows = torch.arange(len(tokens), device=tokens.device)
    with attending(watch):
        run(modules, rows, input_ids=tokens[None], position_ids=rows[None])
    if not shapes:
        raise unsupported(config, NO_INTERFACE)
    if len(set(shapes)) > 1:
        raise unsupported(config, "its layers' attention differs in shape")
    return AttentionShape(len(shapes), *shapes[0])
