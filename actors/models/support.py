"""What a config alone shows that we can't serve."""

from typing import Any

from actors.config import EngineSettings, UnsupportedModelError
from actors.models.schemes import is_reordered, quantization_of, quantization_problem

LLAMA_FAMILY = {"llama", "mistral", "qwen2", "qwen3", "granite"}
LLAMA_FAMILY |= {"mixtral", "qwen2_moe", "qwen3_moe", "granitemoe"}
ROPE_SCALINGS = ("default", "linear", "llama3", "yarn")
NOT_A_DECODER = (
    "it is an encoder, or has no head that predicts the next token; "
    "if it embeds or reranks, set engine.task"
)
NO_ATTENTION = "it is a state-space model with no attention layer"
RECURRENT_TYPES = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
WITHOUT_ATTENTION = {"linear_attention", "mamba", "conv", "moe", "mlp", "dummy"}
LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
LAYER_TYPES |= RECURRENT_TYPES | WITHOUT_ATTENTION
OTHER_TASKS = ("ForMaskedLM", "ForPreTraining", "ForQuestionAnswering", "Classification")


def unsupported(config: Any, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"this {config.model_type} model can't be served: {cause}")


def has_vision(config: Any) -> bool:
    """Of a checkpoint's whole config."""
    return getattr(config, "vision_config", None) is not None


def in_llama_family(config: Any) -> bool:
    """Whether our own forward pass runs it."""
    return (
        config.model_type in LLAMA_FAMILY
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in ROPE_SCALINGS
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
    )


def takes_own_pass(config: Any, settings: EngineSettings) -> bool:
    """Of a checkpoint's whole config. Our own pass keeps the KV that a window has passed."""
    if not in_llama_family(config):
        return False
    windows, choice = layer_windows(config), settings.sliding_windows
    keeps = choice == "keep" or settings.reuses_chunks
    return keeps or windows == {None} or (len(windows) == 1 and choice != "free")


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The RoPE parameters: none, one set, or a set for each type of layer."""
    parameters = getattr(config, "rope_parameters", None)
    if not parameters:
        return []
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]


def fix_longrope(config: Any, length: int) -> tuple[str, ...]:
    """Give sequences of any length the factors of one of `length`, and say which those are.

    Transformers changes factors as a sequence grows, which would make its cached keys stale.
    """
    chosen = []
    for rope in rope_settings(config):
        if rope.get("rope_type") == "longrope":
            kind = "long" if length > rope["original_max_position_embeddings"] else "short"
            for field in "factor", "mscale":
                if (value := rope.get(f"{kind}_{field}")) is not None:
                    rope[f"short_{field}"] = rope[f"long_{field}"] = value
            chosen.append(f"{kind} rope")
    return tuple(chosen)


def _has_relative_positions(config: Any) -> bool:
    """As T5 has. Its context length is then only a default, and no limit."""
    return config.is_encoder_decoder and not hasattr(config, "max_position_embeddings")


def context_length(config: Any) -> int | None:
    length: int | None = getattr(config, "max_position_embeddings", None)
    if _has_relative_positions(config):
        return getattr(config, "n_positions", None) or 512
    for rope in rope_settings(config):
        # YaRN is switched on by adding a factor, often leaving the length as it was.
        if length and rope.get("rope_type") == "yarn" and rope.get("factor"):
            original = rope.get("original_max_position_embeddings", length)
            length = max(length, int(original * rope["factor"]))
    return length


def layer_types(config: Any) -> list[str]:
    """Empty if the config doesn't tell them apart."""
    return list(getattr(config, "layer_types", None) or ())


def layer_type(config: Any, module: Any) -> str | None:
    types, layer = layer_types(config), getattr(module, "layer_idx", None)
    return types[layer] if layer is not None and layer < len(types) else None


def is_hybrid(config: Any) -> bool:
    return not RECURRENT_TYPES.isdisjoint(layer_types(config))


def layer_config(config: Any, layer: int | None) -> Any:
    """A size that differs between layers can be read only from one layer's config."""
    differs = getattr(config, "is_heterogeneous", False)
    return config.per_layer_config[layer or 0] if differs else config


def layer_window(config: Any, layer: int) -> int | None:
    """How many positions a layer's attention sees, if not all."""
    types = layer_types(config)
    if types and types[layer] == "chunked_attention":
        return int(config.attention_chunk_size)
    if types and types[layer] not in ("sliding_attention", "hybrid_sliding"):
        return None
    if not hasattr(type(config), "sliding_window"):  # a stray key, which the model ignores
        return None
    return config.sliding_window or None


def layer_windows(config: Any) -> set[int | None]:
    return {layer_window(config, layer) for layer in range(len(layer_types(config)) or 1)}


def head_counts(config: Any, layer: int | None = None) -> tuple[int, int]:
    """Of queries, and of keys and values."""
    heads = (own := layer_config(config, layer)).num_attention_heads
    return heads, getattr(own, "num_key_value_heads", None) or heads


def all_head_counts(config: Any) -> set[tuple[int, int]]:
    return {head_counts(config, layer) for layer in range(len(layer_types(config)) or 1)}


def tensor_parallel_sizes(config: Any) -> list[int]:
    """Each rank gets as many heads, and whole KV heads or a copy of one."""
    counts = all_head_counts(config)
    return [
        size
        for size in range(1, min(counts)[0] + 1)
        if all(heads % size == 0 and (kv % size == 0 or size % kv == 0) for heads, kv in counts)
    ]


def check_config(config: Any, generates: bool = True) -> None:
    if generates and any(name.endswith(OTHER_TASKS) for name in config.architectures or ()):
        raise unsupported(config, NOT_A_DECODER)
    if problem := quantization_problem(quantization_of(config.to_dict())):
        raise unsupported(config, f"its checkpoint is quantized {problem}, which is not supported")
    text = config.get_text_config()
    headless = any(name.endswith("Model") for name in config.architectures or ())
    if generates and headless and config.model_type in LLAMA_FAMILY:
        raise unsupported(config, NOT_A_DECODER)
    if getattr(text, "alibi", None):
        raise unsupported(config, "it uses ALiBi")
    # Gemma 4's "vision" means only that an image's tokens see each other.
    if generates and getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise unsupported(config, "it uses bidirectional attention")
    types = set(layer_types(text))
    if others := types - LAYER_TYPES:
        raise unsupported(config, f"it has layers of the kind {', '.join(sorted(others))}")
    recurrent = is_hybrid(text) or hasattr(text, "state_size")
    if recurrent and types <= WITHOUT_ATTENTION:
        raise unsupported(config, NO_ATTENTION)
    if any(rope.get("rope_type") == "dynamic" for rope in rope_settings(text)):
        raise unsupported(config, "with dynamic RoPE, KV depends on the sequence's length")


def check_chunk_reuse(config: Any) -> None:
    """Of a checkpoint's whole config. On any other model outside the Llama family it is idle."""
    text = config.get_text_config()
    features = {
        "an encoder": config.is_encoder_decoder,
        "images": has_vision(config),
        "recurrent layers": is_hybrid(text),
        "latent attention": getattr(text, "kv_lora_rank", None),
        "chunked attention": getattr(text, "attention_chunk_size", None),
        "soft-capped attention": getattr(text, "attn_logit_softcapping", None),
    }
    if feature := next(filter(features.get, features), None):
        raise unsupported(config, f"engine.cache_reuse (chunk reuse) can't go with {feature}")


def check_settings(config: Any, quantization: dict[str, Any], settings: EngineSettings) -> None:
    """Whether the engine's settings suit the model, whose text config this is."""
    size, limit = settings.tensor_parallel, context_length(config)
    if size > 1 and size not in (sizes := tensor_parallel_sizes(config)):
        cause = f"tensor_parallel is {size}, which doesn't divide its heads"
        raise unsupported(config, f"{cause}; the sizes that do are {', '.join(map(str, sizes))}")
    if size > 1 and is_reordered(quantization):
        raise unsupported(config, "activation ordering (desc_act) can't go with tensor_parallel")
    if quantization and settings.quantization != "auto":
        raise unsupported(config, "it is quantized already, so engine.quantization can't be set")
    if not (limit or settings.max_model_len):
        raise unsupported(config, "its config has no context length: set max_model_len")
    if limit and (length := settings.max_model_len) > limit and not _has_relative_positions(config):
        raise unsupported(config, f"max_model_len is {length}, over the model's {limit}")
