"""The memory that a model will take, from its `config.json`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from actors.config import EngineSettings, UnsupportedModelError
from actors.models.checkpoint import read_json, read_whole_config
from actors.models.cross_attention import seq2seq_skeleton
from actors.models.interface import LayerCache
from actors.models.layers.grafts import can_shrink, split_styles
from actors.models.layout import Layout
from actors.models.pooling.encoder import encoder_class
from actors.models.pooling.recipe import read_recipe
from actors.models.schemes import code_and_group, is_reordered, left_in_floats, quantization_of
from actors.models.skeleton import Skeleton
from actors.models.support import (
    WITHOUT_ATTENTION,
    context_length,
    head_counts,
    layer_config,
    layer_types,
    layer_window,
    takes_own_pass,
    tensor_parallel_sizes,
)


class _Cached(NamedTuple):
    caches: Sequence[LayerCache]
    state_bytes: Sequence[int] = ()


def footprint(folder: Path, settings: EngineSettings) -> dict[str, Any]:
    """As plain data. It is for GPUs, unless the settings' device is `cpu`.

    `ranks` has each possible `tensor_parallel`, with one rank's bytes of weights, of a token, and
    of what a request holds whatever its length: its windows and its recurrent state.
    """
    whole, quantization = (
        read_whole_config(folder),
        quantization_of(read_json(folder / "config.json")),
    )
    config, own = whole.get_text_config(), takes_own_pass(whole, settings)
    stored = str(config.dtype or whole.dtype or torch.bfloat16).removeprefix("torch.")
    on_cpu = settings.device == "cpu"
    dtype = settings.dtype if settings.dtype != "auto" else "float32" if on_cpu else stored
    kv_dtype = dtype if settings.kv_dtype == "auto" else settings.kv_dtype
    length = settings.max_model_len or context_length(config) or 0
    settings = replace(settings, kv_dtype=kv_dtype, max_model_len=length)  # type: ignore[arg-type]
    # The CPU's kernels widen each weight as they read it.
    held = stored if on_cpu and own and dtype == "float32" else dtype
    itemsize = getattr(torch, held).itemsize
    asked = None if settings.quantization == "auto" else settings.quantization
    facts = {"own": own, "format": quantization.get("quant_method") or asked or held}
    facts |= {"kv_dtype": kv_dtype, "length": length}
    if recipe := read_recipe(folder, settings):
        facts |= {"task": recipe.task, "length": min(length, recipe.max_length or length)}
    if recipe and not recipe.causal:
        with torch.device("meta"):
            count = sum(p.numel() for p in encoder_class(recipe).from_config(whole).parameters())
        ranks = [(1, count * getattr(torch, dtype).itemsize, 0, 0)]
        return facts | {"own": False, "probed": False, "parameters": count, "ranks": ranks}
    if recipe:
        found = _decoder(Skeleton(folder, quantization), quantization, settings, itemsize, own)
        return facts | found | {"ranks": found["ranks"][:1]}
    if whole.is_encoder_decoder:
        return facts | _encoder_decoder(folder, settings, itemsize)
    return facts | _decoder(Skeleton(folder, quantization), quantization, settings, itemsize, own)


def _encoder_decoder(folder: Path, settings: EngineSettings, itemsize: int) -> dict[str, Any]:
    """Every rank has all the weights."""
    modules, (layers, heads, _, head_dim) = seq2seq_skeleton(folder, None)
    parameters = sum(each.numel() for each in modules.parameters())
    ranks = [
        (
            n,
            parameters * itemsize,
            *_kv(_Cached([LayerCache(heads // n, head_dim)] * layers), settings),
        )
        for n in range(1, heads + 1)
        if heads % n == 0
    ]
    return {"probed": True, "parameters": parameters, "ranks": ranks}


def _decoder(
    skeleton: Skeleton,
    quantization: dict[str, Any],
    settings: EngineSettings,
    itemsize: int,
    own: bool,
) -> dict[str, Any]:
    config, sizes = skeleton.config, _sizes(skeleton, quantization, settings, itemsize, own)
    styles, splits = dict[str, str](), own and not is_reordered(quantization)
    with suppress(UnsupportedModelError):
        if not is_reordered(quantization):
            styles, splits = split_styles(skeleton.modules), True
    splits_kv = own or any(n.endswith(".k_proj") and how == "colwise" for n, how in styles.items())
    caches = skeleton.caches or _stated_caches(config)
    if own:
        caches = [cache._replace(window=None) for cache in caches]

    def share(name: str, ranks: int) -> float:
        """The part of a parameter that a rank holds."""
        module = name.rpartition(".")[0]
        if (own or styles.get(module) == "colwise") and module.endswith((".k_proj", ".v_proj")):
            attention = skeleton.modules.get_submodule(module.rpartition(".")[0])
            return 1 / min(ranks, head_counts(config, getattr(attention, "layer_idx", None))[1])
        ends = own and module in ("model.embed_tokens", "lm_head")
        projects = own and module.endswith("_proj")
        return 1 / ranks if ends or projects or module in styles | skeleton.experts else 1

    def rank(ranks: int) -> tuple[int, ...]:
        weights = round(sum(size * share(name, ranks) for name, size in sizes.items()))
        parts = ranks if splits_kv else 1
        held = [cache._replace(kv_heads=max(1, cache.kv_heads // parts)) for cache in caches]
        return ranks, weights, *_kv(_Cached(held, skeleton.state_bytes), settings)

    return {
        "probed": own or skeleton.caches is not None,
        "parameters": sum(each.numel() for each in skeleton.modules.parameters()),
        "ranks": [rank(ranks) for ranks in (tensor_parallel_sizes(config) if splits else [1])],
    }


def _kv(model: _Cached, settings: EngineSettings) -> tuple[int, int]:
    """The bytes of a token, and those that a request holds beside its tokens'."""
    layout = Layout.of(model, settings)
    spec, block = layout.spec, layout.block_bytes
    blocks = spec.window_groups * (spec.window_blocks + 1) + spec.state_blocks
    return -(-block // settings.block_size), blocks * block


def _sizes(
    skeleton: Skeleton,
    quantization: dict[str, Any],
    settings: EngineSettings,
    itemsize: int,
    own: bool,
) -> dict[str, float]:
    """Each parameter's bytes."""
    bits, group = code_and_group(quantization)
    per_group = 4 if bits == 8 else 5 if settings.device == "cpu" else 3  # a scale, and a zero
    skipped = [re.compile(pattern) for pattern in left_in_floats(quantization)]
    asked, sizes = settings.quantization != "auto", {}
    # Our own forward pass quantizes the embedding and the head too.
    ends = ("model.embed_tokens", "lm_head") if asked and own else ()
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


def _stated_caches(config: Any) -> list[LayerCache]:
    """By the config's usual names, for a model that can't be run without its weights."""
    caches = []
    for layer, kind in enumerate(layer_types(config) or [""] * config.num_hidden_layers):
        own, (heads, kv_heads) = layer_config(config, layer), head_counts(config, layer)
        if kind in WITHOUT_ATTENTION:
            continue
        if rank := getattr(own, "kv_lora_rank", None):
            caches.append(LayerCache(1, rank + own.qk_rope_head_dim, latent=True))
        else:
            head_dim = getattr(own, "head_dim", None) or own.hidden_size // heads
            caches.append(LayerCache(kv_heads, head_dim, layer_window(config, layer)))
    return caches
