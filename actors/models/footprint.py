"""The memory that a model will take, from its `config.json`."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from actors.config import EngineSettings, UnsupportedModelError, kv_head_bytes
from actors.models.checkpoint import read_json
from actors.models.interface import AttentionShape
from actors.models.layers.grafts import can_shrink, split_styles
from actors.models.schemes import code_and_group, is_reordered, left_in_floats, quantization_of
from actors.models.skeleton import Skeleton
from actors.models.support import (
    context_length,
    in_llama_family,
    kv_head_count,
    tensor_parallel_sizes,
)


def footprint(folder: Path, settings: EngineSettings) -> dict[str, Any]:
    """As plain data. It is for GPUs, unless the settings' device is `cpu`.

    `ranks` has each possible `tensor_parallel`, with one rank's bytes of weights and of a token.
    """
    quantization = quantization_of(fields := read_json(folder / "config.json"))
    skeleton = Skeleton(folder, quantization)
    config, own = skeleton.config, in_llama_family(skeleton.config)
    stored = config.dtype or skeleton.modules.config.dtype or torch.bfloat16
    stored, on_cpu = str(stored).removeprefix("torch."), settings.device == "cpu"
    dtype = settings.dtype if settings.dtype != "auto" else "float32" if on_cpu else stored
    kv_dtype = dtype if settings.kv_dtype == "auto" else settings.kv_dtype
    # The CPU's kernels widen each weight as they read it.
    held = stored if on_cpu and own and dtype == "float32" else dtype
    sizes = _sizes(skeleton, quantization, settings, getattr(torch, held).itemsize)

    styles: dict[str, str] = {}
    with suppress(UnsupportedModelError):
        styles = {} if is_reordered(quantization) else split_styles(skeleton.modules)
    layers, _, kv_heads, head_dim = skeleton.shape or _stated_shape(config)
    splits = not is_reordered(quantization) and (own or styles)
    splits_kv = own or any("att" in n and how == "colwise" for n, how in styles.items())

    def share(name: str, ranks: int) -> float:
        """The part of a parameter that a rank holds."""
        module = name.rpartition(".")[0]
        if splits_kv and module.endswith((".k_proj", ".v_proj")):
            return 1 / min(ranks, kv_heads)
        ends = own and module in ("model.embed_tokens", "lm_head")
        projects = own and module.endswith("_proj")
        return 1 / ranks if ends or projects or module in styles | skeleton.experts else 1

    def rank(ranks: int) -> tuple[int, int, int]:
        weights = round(sum(size * share(name, ranks) for name, size in sizes.items()))
        heads = max(1, kv_heads // ranks) if splits_kv else kv_heads
        return ranks, weights, 2 * layers * heads * kv_head_bytes(kv_dtype, head_dim)

    asked = None if settings.quantization == "auto" else settings.quantization
    # Only the tensors' names tell whether a language model loads out of a larger one.
    whole = skeleton.modules.config.model_type == fields["model_type"]
    return {
        "own": own,
        "probed": own or (whole and skeleton.shape is not None),
        "parameters": sum(each.numel() for each in skeleton.modules.parameters()),
        "format": quantization.get("quant_method") or asked or held,
        "kv_dtype": kv_dtype,
        "length": settings.max_model_len or context_length(config),
        "ranks": [rank(ranks) for ranks in (tensor_parallel_sizes(config) if splits else [1])],
    }


def _sizes(
    skeleton: Skeleton, quantization: dict[str, Any], settings: EngineSettings, itemsize: int
) -> dict[str, float]:
    """Each parameter's bytes."""
    bits, group = code_and_group(quantization)
    per_group = 4 if bits == 8 else 5 if settings.device == "cpu" else 3  # a scale, and a zero
    skipped = [re.compile(pattern) for pattern in left_in_floats(quantization)]
    asked, sizes = settings.quantization != "auto", {}
    # Our own forward pass quantizes the embedding and the head too.
    ends = ("model.embed_tokens", "lm_head") if asked and in_llama_family(skeleton.config) else ()
    for name, parameter in skeleton.modules.named_parameters():
        module = skeleton.modules.get_submodule(owner := name.rpartition(".")[0])
        if owner in skeleton.experts:
            shrinks = parameter.ndim == 3
        else:
            linear = type(module) is nn.Linear and can_shrink(owner, module)
            shrinks = (linear or owner in ends) and parameter.ndim == 2
        each: float = itemsize
        if shrinks and (asked or quantization) and not any(p.search(owner) for p in skipped):
            each = bits / 8 + per_group / (group or parameter.shape[-1])
        sizes[name] = parameter.numel() * each
    return sizes


def _stated_shape(config: Any) -> AttentionShape:
    heads, kv_heads = config.num_attention_heads, kv_head_count(config)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return AttentionShape(config.num_hidden_layers, heads, kv_heads, head_dim)
