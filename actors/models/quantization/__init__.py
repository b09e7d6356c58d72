"""Reads a part of a matrix, however its checkpoint stores it. Each format has a module."""

from actors.models.checkpoint import Checkpoint
from actors.models.quantization import awq, compressed_tensors, gptq, mxfp4, scaled
from actors.models.quantization.parts import Part, Read


def is_stored(checkpoint: Checkpoint, name: str) -> bool:
    return f"{name}.weight" in checkpoint or is_quantized(checkpoint, name)


def is_quantized(checkpoint: Checkpoint, name: str) -> bool:
    endings = ".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", "_blocks"
    return any(name + ending in checkpoint for ending in endings)


def read_matrix(checkpoint: Checkpoint, part: Part) -> Read:
    """A layer that the quantizer left out is told by its tensors, and not by the config's lists."""
    name = part.name
    if not is_quantized(checkpoint, name):
        return Read(part.floats(checkpoint))
    if f"{name}.qweight" in checkpoint:
        method = checkpoint.quantization.get("quant_method")
        return (awq.read if method == "awq" else gptq.read)(checkpoint, part)
    if f"{name}.weight_packed" in checkpoint:
        return compressed_tensors.read(checkpoint, part)
    return (mxfp4.read if f"{name}_blocks" in checkpoint else scaled.read)(checkpoint, part)
