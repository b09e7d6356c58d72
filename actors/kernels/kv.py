"""How KV is stored in a type other than the arithmetic's, in plain torch.

In 8 bits, each token's key or value in each head has a scale of its own, so that what is stored
depends on no other token. A tile holds all its codes, and then its float32 scales.
"""

import torch
from torch import Tensor

from actors.config import EngineSettings, UnsupportedModelError
from cache.pages import SCALE_BYTES

# Pages of fp8 are bytes, since few operations take its own type, and Triton none before sm_89.
CODES = {"int8": torch.int8, "fp8": torch.uint8}
_SMALLEST_PEAK = 1e-20  # so that zeros have a scale too


def page_dtype(settings: EngineSettings, head_dim: int) -> torch.dtype:
    """For settings with nothing left on auto."""
    name = settings.kv_dtype
    if name in CODES and head_dim % SCALE_BYTES:  # The scales would be misaligned.
        raise UnsupportedModelError(
            f"engine.kv_dtype {name} needs a head size that is a multiple of 4, not {head_dim}"
        )
    return CODES.get(name) or getattr(torch, name)


def head_size(shape: tuple[int, ...], itemsize: int) -> int:
    """Of pages with this shape and bytes in an element."""
    return shape[-1] - (SCALE_BYTES if itemsize == 1 else 0)


def split_tiles(pages: Tensor) -> list[Tensor]:
    """Views of token-major pages: `[..., block_size, head_dim]`, and any `[..., block_size, 1]`."""
    if pages.is_floating_point():
        return [pages]
    block_size, head_dim = pages.shape[-2], head_size(pages.shape, 1)
    codes, scales = pages.flatten(-2).tensor_split([block_size * head_dim], dim=-1)
    return [codes.unflatten(-1, (block_size, head_dim)), scales.view(torch.float32)[..., None]]


def encode(heads: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """`[..., head_dim]` as the parts that `split_tiles` gives for pages of `dtype`."""
    if heads.dtype == dtype:
        return [heads]
    if dtype.is_floating_point:
        return [heads.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)]
    peaks = heads.float().abs().amax(-1, keepdim=True).clamp(min=_SMALLEST_PEAK)
    if dtype == torch.int8:
        return [(heads / (scales := peaks / 127)).round().to(dtype), scales]
    return [(heads / (scales := peaks / 448)).to(torch.float8_e4m3fn).view(dtype), scales]


def decode(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    if len(parts) == 1:
        return parts[0].to(dtype)
    codes, scales = parts
    values = codes.view(torch.float8_e4m3fn) if codes.dtype == torch.uint8 else codes
    return (values.float() * scales).to(dtype)


def store(heads: Tensor, pages: Tensor, slots: Tensor) -> None:
    """Write `[rows, 2, kv_heads, head_dim]` to token-major pages. No slot may be negative."""
    block_size = pages.shape[3]
    for part, stored in zip(split_tiles(pages), encode(heads, pages.dtype), strict=True):
        part[slots // block_size, :, :, slots % block_size] = stored


def fill_with_noise(pages: Tensor) -> None:
    """Make every slot of token-major pages a normal random key or value."""
    for layer in pages:
        parts = split_tiles(layer)
        noise = torch.randn(parts[0].shape, device=pages.device)
        for part, stored in zip(parts, encode(noise, pages.dtype), strict=True):
            part.copy_(stored)
