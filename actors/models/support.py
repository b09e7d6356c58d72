"""What a config alone shows that we can't serve."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from actors.config import EngineSettings, UnsupportedModelError
from actors.models.schemes import is_reordered, quantization_of, quantization_problem

LLAMA_FAMILY = {"llama", "mistral", "qwen2", "qwen3", "granite"}
LLAMA_FAMILY |= {"mixtral", "qwen2_moe", "qwen3_moe", "granitemoe"}
ROPE_SCALINGS = ("default", "linear", "llama3", "yarn")
NOT_A_DECODER = "it is an encoder, or has no head that predicts the next token"
MULTIMODAL = "its language model is part of a multimodal one, and can't be loaded alone"
OTHER_TASKS = ("ForMaskedLM", "ForPreTraining", "ForQuestionAnswering", "Classification")


def unsupported(config: Any, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"this {config.model_type} model can't be served: {cause}")


def whole_config(folder: Path) -> Any:
    """Of which a multimodal checkpoint's text config is a part."""
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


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


def kv_head_count(config: Any) -> int:
    return int(getattr(config, "num_key_value_heads", None) or config.num_attention_heads)


def tensor_parallel_sizes(config: Any) -> list[int]:
    """Each rank gets as many heads, and whole KV heads or a copy of one."""
    heads, kv_heads = config.num_attention_heads, kv_head_count(config)
    sizes = (size for size in range(1, heads + 1) if heads % size == 0)
    return [size for size in sizes if kv_heads % size == 0 or size % kv_heads == 0]


def check_config(config: Any) -> None:
    if any(name.endswith(OTHER_TASKS) for name in config.architectures or ()):
        raise unsupported(config, NOT_A_DECODER)
    if problem := quantization_problem(quantization_of(config.to_dict())):
        raise unsupported(config, f"its checkpoint is quantized {problem}, which is not supported")
    text = config.get_text_config()
    headless = any(name.endswith("Model") for name in config.architectures or ())
    if headless and config.model_type in LLAMA_FAMILY:
        raise unsupported(config, NOT_A_DECODER)
    if getattr(text, "alibi", None):
        raise unsupported(config, "it uses ALiBi")
    # Gemma 4's "vision" means only that an image's tokens see each other.
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise unsupported(config, "it uses bidirectional attention")
    for rope in rope_settings(text):
        if (kind := rope.get("rope_type")) in ("dynamic", "longrope"):
            raise unsupported(config, f"with {kind} RoPE, KV depends on the sequence's length")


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
    if limit and (length := settings.max_model_len) > limit:
        raise unsupported(config, f"max_model_len is {length}, over the model's {limit}")
