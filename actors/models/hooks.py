"""Finds transformers' class for a model, and hooks into its attention. It needs no weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
)

from actors.kernels.interface import Variant
from actors.models.attention import AttentionLayer, Temperature
from actors.models.interface import LayerCache
from actors.models.support import (
    NO_ATTENTION,
    NOT_A_DECODER,
    has_vision,
    is_hybrid,
    layer_type,
    layer_window,
    unsupported,
)

NO_INTERFACE = "it doesn't go through transformers' AttentionInterface"
OWN_MASK = "its attention is sparse, or has another mask than a causal, sliding or chunked one"
IMPLEMENTATION, PROBE = "warmfront", "warmfront_probe"
KNOWN_TENSORS = ("position_ids", "cache_position", "logits_to_keep", "s_aux")
ATTENTION_OPTIONS = {"alibi": "ALiBi", "position_bias": "a position bias in attention"}

# Not every model hands its keyword arguments down to attention, so the step travels beside them.
_attention: ContextVar[Any] = ContextVar("attention")
for _name in IMPLEMENTATION, PROBE:
    AttentionInterface.register(_name, lambda *args, **kw: (_attention.get()(*args, **kw), None))
AttentionMaskInterface.register(PROBE, lambda **asked: _attention.get().mask(**asked))


def model_class(folder: Path) -> tuple[Any, Any]:
    """And the config to build it from."""
    given = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text = given.get_text_config()
    for each in given, text:  # or transformers would want its own kernels
        vars(each).pop("quantization_config", None)
    if has_vision(given) and type(given) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(given)], given
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise unsupported(given, NOT_A_DECODER)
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


def attend(*args: Any, **options: Any) -> Tensor:
    """What is in that place now, for a layer that doesn't go through `AttentionInterface`."""
    return cast(Tensor, _attention.get()(*args, **options))


def run(modules: Any, outputs: Tensor, **inputs: Any) -> Tensor:
    """The logits of the rows `outputs`."""
    logits: Tensor = modules(**inputs, logits_to_keep=outputs, use_cache=False).logits[0]
    return logits if len(logits) == len(outputs) else logits[outputs]


def take_over_attention(modules: Any, tokens: Tensor) -> list[AttentionLayer]:
    """Watch what the layers ask of attention, since configs have no common names for it."""
    probe = _Probe(config := modules.config.get_text_config())
    for module in filter(_is_latent, modules.get_decoder().modules()):
        # Attention then gets the latent, with its rotated part, in the place of the keys.
        module.expand_kv = lambda latent, rotated: (torch.cat([latent, rotated], dim=-1), latent)
    # A vision tower keeps its own attention.
    parts = [key for key in modules.config.sub_configs if getattr(modules.config, key) is config]
    modules.set_attn_implementation(dict.fromkeys(parts or [""], PROBE))
    rows = torch.arange(len(tokens), device=tokens.device)
    # Transformers looks at these values, or without them at the positions', which meta lacks.
    unpadded = torch.ones_like(rows, device="cpu" if rows.is_meta else rows.device)
    inputs = {"input_ids": tokens, "position_ids": rows, "attention_mask": unpadded}
    with attending(probe):
        run(modules, rows, **{name: each[None] for name, each in inputs.items()})
    modules.set_attn_implementation(dict.fromkeys(parts or [""], IMPLEMENTATION))
    if not probe.layers:
        raise unsupported(config, NO_ATTENTION if is_hybrid(config) else NO_INTERFACE)
    return probe.layers


def _is_latent(module: Any) -> bool:
    names = "expand_kv", "kv_b_proj", "kv_lora_rank", "v_head_dim"
    return all(hasattr(module, name) for name in names)


class _Probe:
    """Stands for attention and for its masks, in one run of the modules."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.layers: list[AttentionLayer] = []
        self._masks: list[tuple[Tensor, int | None]] = []  # each with its window
        self._kv: list[tuple[Tensor, Tensor]] = []  # of each cache

    def mask(
        self, q_length: int, kv_length: int, local_size: int | None = None, **asked: Any
    ) -> Tensor:
        if asked.get("use_vmap"):  # which transformers needs for a model's own pattern
            raise unsupported(self._config, OWN_MASK)
        shape = 1, 1, q_length, kv_length
        mask = torch.zeros(shape, dtype=asked.get("dtype"), device=asked.get("device"))
        self._masks.append((mask, local_size))
        return mask

    def __call__(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        config, (_, heads, rows, query_size) = self._config, query.shape
        if not getattr(module, "is_causal", True):
            raise unsupported(config, NOT_A_DECODER)
        for option, given in options.items():
            if isinstance(given, Tensor) and option not in KNOWN_TENSORS:
                feature = ATTENTION_OPTIONS.get(option, f"`{option}` in attention")
                raise unsupported(config, f"it uses {feature}")
        window = self._window(module, attention_mask, options)
        chunk = window if layer_type(config, module) == "chunked_attention" else None
        variant = Variant(chunk, options.get("softcap") or None, options.get("s_aux"))
        latent = _is_latent(module)
        if latent and (window or any(each is not None for each in variant)):
            raise unsupported(config, "its latent attention has a window, a soft cap or sinks")
        cache = LayerCache(key.shape[1], max(key.shape[3], value.shape[3]), window, latent)
        same = (n for n, (k, v) in enumerate(self._kv) if k is key and v is value)
        if stores := (index := next(same, len(self._kv))) == len(self._kv):
            self._kv.append((key, value))
        elif any(layer.index == index and layer.cache != cache for layer in self.layers):
            raise unsupported(config, "layers with different windows share their KV")
        scale = float(options.get("scaling") or query_size**-0.5)
        self.layers.append(
            AttentionLayer(
                module, heads, cache, index, stores, scale, variant, _temperature(module)
            )
        )
        return query.new_zeros(1, rows, heads, module.v_head_dim if latent else value.shape[3])

    def _window(self, module: Any, mask: Tensor | None, options: dict[str, Any]) -> int | None:
        """The mask's, since that is what transformers' own attention obeys."""
        if not self._masks or mask is None:
            layer = getattr(module, "layer_idx", None) or len(self.layers)
            window: int | None = options.get("sliding_window", layer_window(self._config, layer))
            return window
        for each, window in self._masks:
            if each is mask:
                return window
        raise unsupported(self._config, OWN_MASK)


def _temperature(module: Any) -> Temperature | None:
    """Take it over, because the module would count positions from the step's first row."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return None
    module.attn_temperature_tuning = False
    return Temperature(module.floor_scale, module.attn_scale)
