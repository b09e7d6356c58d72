"""Numba kernels, compiled for the host: float32 arithmetic over weights kept as they are stored.

With `dtype: bfloat16`, weights and KV are kept in that type, and `pairs` rounds its inputs.

Every sum runs in an order that only the row's own position decides, so a token's logits are the
same bits however it is chunked, batched or shared among threads.
"""

from actors.kernels.cpu.backend import CpuKernels

__all__ = ["CpuKernels"]
