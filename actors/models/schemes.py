"""What a checkpoint's `quantization_config` says, in each quantizer's own words."""

import re
from typing import Any

METHODS = ("awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "modelopt", "mxfp4")
SCALED_FORMATS = ("dense", *(f"{kind}-quantized" for kind in ("float", "int", "mxfp8", "naive")))
# The second is early compressed-tensors', and the third is MLX's.
_KEYS = "quantization_config", "compression_config", "quantization"
_LAYOUT_KEYS = "checkpoint_format", "format", "version"


def quantization_of(fields: dict[str, Any]) -> dict[str, Any]:
    """From all that `config.json` has."""
    places = fields, fields.get("text_config") or {}
    found = (place.get(key) for place in places for key in _KEYS)
    return next((each for each in found if each and isinstance(each, dict)), {})


def quantization_problem(settings: dict[str, Any]) -> str:
    """How it is quantized, if that is a way that we can't read."""
    method, bits = settings.get("quant_method"), settings.get("bits") or settings.get("w_bit")
    layout = str(next(filter(None, map(settings.get, _LAYOUT_KEYS)), "")).lower()
    if settings and method not in METHODS:
        return f"by {method or 'an unnamed method'}"
    if method == "modelopt" and (algorithm := settings.get("quant_algo")) != "FP8":
        return f"by ModelOpt to {algorithm}"
    if method == "fp8" and (kind := settings.get("fmt") or "e4m3") != "e4m3":
        return f"to FP8 as {kind}"
    if method in ("awq", "gptq") and (words := settings.get("pack_dtype") or "int32") != "int32":
        return f"and packed in {words}"
    if method == "awq":
        layout = "llm-awq" if settings.get("backend") == "llm-awq" else layout or "gemm"
        if bits not in (4, None) or layout != "gemm":
            return f"by AWQ to {bits or 4} bits in the layout {layout}"
    if method == "gptq":
        layout = "marlin" if settings.get("is_marlin_format") else layout or "gptq"
        overrides = filter(None, (settings.get("dynamic") or {}).values())
        for each in bits, *(override.get("bits", bits) for override in overrides):
            if each not in (4, 8) or layout not in ("gptq", "gptq_v2"):
                return f"by GPTQ to {each} bits in the layout {layout}"
    return _compressed_problem(settings) if method == "compressed-tensors" else ""


def _compressed_problem(settings: dict[str, Any]) -> str:
    if settings.get("transform_config"):
        return "after a rotation (transform_config)"
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"and stored as {sparse}"
    for weights in _schemes(settings):
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        if (format := weights["format"]) == "pack-quantized":
            if (strategy := weights.get("strategy")) not in ("group", "channel", None):
                return f"and packed with a scale for each {strategy}"
            readable = kind == "int" and bits in (4, 8)
        else:  # Narrower integers take a byte each too.
            readable = format in SCALED_FORMATS and (bits == 8 or (kind == "int" and bits < 8))
            readable = readable and not _scatters(weights)
        if not readable:
            return f"to {kind}{bits} in the format {format}"
    return ""


def is_reordered(settings: dict[str, Any]) -> bool:
    """Whether activation ordering has scattered each group's inputs."""
    static = settings.get("static_groups") or (settings.get("meta") or {}).get("static_groups")
    if settings.get("desc_act") and not static:
        return code_and_group(settings)[1] is not None
    return any(map(_scatters, _schemes(settings)))


def code_and_group(settings: dict[str, Any]) -> tuple[int, int | None]:
    """The bits that hold a weight, and how many of a row's share a scale, if not all."""
    if settings.get("quant_method") == "mxfp4":
        return 4, 32
    if settings.get("quant_method") in ("awq", "gptq"):
        return settings.get("bits") or 4, max(0, settings.get("group_size") or 128) or None
    weights = next(iter(_schemes(settings)), {})
    block = weights.get("block_structure") or settings.get("weight_block_size") or [None, None]
    bits = weights.get("num_bits", 8) if weights.get("format") == "pack-quantized" else 8
    return bits, max(0, weights.get("group_size") or block[1] or 0) or None


def block_size(settings: dict[str, Any]) -> list[int]:
    """The rows and columns that share a scale, if the weights are scaled by blocks."""
    sizes = (weights.get("block_structure") for weights in _schemes(settings))
    return next(filter(None, [settings.get("weight_block_size"), *sizes]), [128, 128])


def left_in_floats(settings: dict[str, Any]) -> list[str]:
    """Regular expressions, one of which is found in the name of each layer that was left out."""
    keys = "ignore", "ignored_layers", "modules_to_not_convert"
    names = [name for key in keys for name in settings.get(key) or ()]
    patterns = [key[2:] for key in settings.get("dynamic") or () if key.startswith("-:")]
    for name in names:
        plain = re.escape(name).replace(r"\*", ".*")
        patterns.append(name[3:] if name.startswith("re:") else rf"\b{plain}\b")
    return patterns


def _schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of compressed-tensors' groups that quantize weights, each with its format."""
    groups = (settings.get("config_groups") or {}).values()
    return [
        group["weights"] | {"format": group.get("format") or settings.get("format")}
        for group in groups
        if isinstance(group, dict) and group.get("weights")
    ]


def _scatters(weights: dict[str, Any]) -> bool:
    return weights.get("actorder") in (True, "group", "dynamic")
