"""What a config alone shows that we can't serve."""

from typing import Any

from actors.config import UnsupportedModelError

NOT_A_DECODER = "it is an encoder, or has no head that predicts the next token"
OTHER_TASKS = ("ForMaskedLM", "ForPreTraining", "ForQuestionAnswering", "Classification")
LAYER_TYPES = {"full_attention", "sliding_attention"}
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


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """The RoPE parameters: none, one set, or a set for each type of layer."""
    parameters = getattr(config, "rope_parameters", None)
    if not parameters:
        return []
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]


def layer_window(config: Any, layer: int) -> int | None:
    """How many positions a layer's attention sees, if not all."""
    types = getattr(config, "layer_types", None)
    if types and types[layer] != "sliding_attention":
        return None
    if not hasattr(type(config), "sliding_window"):  # a stray key, which the model ignores
        return None
    return config.sliding_window or None


def check_config(config: Any) -> None:
    if config.is_encoder_decoder:
        raise unsupported(config, "it is an encoder-decoder, and only decoders are supported")
    if any(name.endswith(OTHER_TASKS) for name in config.architectures or ()):
        raise unsupported(config, NOT_A_DECODER)
    if getattr(config, "quantization_config", None):
        raise unsupported(config, "its checkpoint is quantized")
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
