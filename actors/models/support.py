"""What a config alone shows that we can't serve."""

from typing import Any

from actors.config import UnsupportedModelError

LLAMA_FAMILY = {"llama", "mistral", "qwen2", "qwen3", "granite"}
LLAMA_FAMILY |= {"mixtral", "qwen2_moe", "qwen3_moe", "granitemoe"}
ROPE_SCALINGS = ("default", "linear", "llama3", "yarn")
NOT_A_DECODER = "it is an encoder, or has no head that predicts the next token"
OTHER_TASKS = ("ForMaskedLM", "ForPreTraining", "ForQuestionAnswering", "Classification")
LAYER_TYPES = {"full_attention", "sliding_attention"}
QUANTIZATION_METHODS = ("awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "mxfp4")
SCALED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "dense")
RECURRENT_FIELDS = ("state_size", "mamba_d_state", "ssm_state_size", "lru_width")
ATTENTION_FEATURES = {
    "alibi": "ALiBi",
    "attn_logit_softcapping": "attention soft-capping",
    "attention_chunk_size": "chunked attention",
    "kv_lora_rank": "latent attention",
    "use_bidirectional_attention": "bidirectional attention",
}


def unsupported(config: Any, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"this {config.model_type} model can't be served: {cause}")


def in_llama_family(config: Any) -> bool:
    """Whether our own forward pass runs it."""
    return (
        config.model_type in LLAMA_FAMILY
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in ROPE_SCALINGS
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1
    )


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The RoPE parameters: none, one set, or a set for each type of layer."""
    parameters = getattr(config, "rope_parameters", None)
    if not parameters:
        return []
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]


def context_length(config: Any) -> int | None:
    length: int | None = getattr(config, "max_position_embeddings", None)
    for rope in rope_settings(config):
        # YaRN is switched on by adding a factor, often leaving the length as it was.
        if length and rope.get("rope_type") == "yarn" and rope.get("factor"):
            original = rope.get("original_max_position_embeddings", length)
            length = max(length, int(original * rope["factor"]))
    return length


def layer_window(config: Any, layer: int) -> int | None:
    """How many positions a layer's attention sees, if not all."""
    types = getattr(config, "layer_types", None)
    if types and types[layer] != "sliding_attention":
        return None
    if not hasattr(type(config), "sliding_window"):  # a stray key, which the model ignores
        return None
    return config.sliding_window or None


def quantization_of(fields: dict[str, Any]) -> dict[str, Any]:
    """From all that `config.json` has."""
    places = fields, fields.get("text_config") or {}
    return next(filter(None, (place.get("quantization_config") for place in places)), {})


def _quantization_problem(settings: dict[str, Any]) -> str:
    method, bits = settings.get("quant_method"), settings.get("bits")
    layout = str(settings.get("checkpoint_format") or settings.get("version") or "").lower()
    if settings and method not in QUANTIZATION_METHODS:
        return f"by {method or 'an unnamed method'}"
    if method == "awq" and (bits not in (4, None) or layout not in ("gemm", "")):
        return f"by AWQ to {bits} bits in the layout {layout}"
    if method == "gptq" and (bits not in (4, 8) or layout not in ("gptq", "gptq_v2", "")):
        return f"by GPTQ to {bits} bits in the layout {layout or 'gptq'}"
    if method != "compressed-tensors":
        return ""
    if settings.get("transform_config"):
        return "after a rotation (transform_config)"
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"and stored as {sparse}"
    for group in (settings.get("config_groups") or {}).values():
        weights, format = group.get("weights") or {}, group.get("format") or settings.get("format")
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        packed = format == "pack-quantized" and kind == "int" and bits in (4, 8)
        if not packed and not (bits == 8 and format in SCALED_FORMATS):
            return f"to {kind}{bits} in the format {format}"
    return ""


def tensor_parallel_sizes(config: Any) -> list[int]:
    """Each rank gets as many heads, and whole KV heads or a copy of one."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    sizes = (size for size in range(1, heads + 1) if heads % size == 0)
    return [size for size in sizes if kv_heads % size == 0 or size % kv_heads == 0]


def check_config(config: Any) -> None:
    if config.is_encoder_decoder:
        raise unsupported(config, "it is an encoder-decoder, and only decoders are supported")
    if any(name.endswith(OTHER_TASKS) for name in config.architectures or ()):
        raise unsupported(config, NOT_A_DECODER)
    if problem := _quantization_problem(quantization_of(config.to_dict())):
        raise unsupported(config, f"its checkpoint is quantized {problem}, which is not supported")
    text = config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - LAYER_TYPES:
        kinds = ", ".join(sorted(others))
        raise unsupported(config, f"it is a state-space or hybrid model, with {kinds} layers")
    if any(hasattr(text, field) for field in RECURRENT_FIELDS):
        raise unsupported(config, "it is a state-space or hybrid model")
    for field, feature in ATTENTION_FEATURES.items():
        if getattr(text, field, None):
            raise unsupported(config, f"it uses {feature}")
    for rope in rope_settings(text):
        if (kind := rope.get("rope_type")) in ("dynamic", "longrope"):
            raise unsupported(config, f"with {kind} RoPE, KV depends on the sequence's length")
