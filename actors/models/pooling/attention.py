"""Attention within each of the inputs that are packed into a step. No KV outlives the step."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from actors.kernels.transfer import send

Bias = Callable[[int], Tensor]  # for a length: `[1, heads, length, length]`


class PackedAttention:
    """Stands for attention in transformers' modules, in one step.

    A CPU takes one input at a time. On a GPU each call has a cost of its own, so inputs are
    `grouped` with those of about their length, and padded for this alone.
    """

    def __init__(self, starts: NDArray[np.int64], device: torch.device, grouped: bool) -> None:
        self._spans = [slice(*pair) for pair in pairwise(starts.tolist())]
        self._groups: list[list[Tensor]] = []
        counts = np.diff(starts)
        sizes = np.ceil(np.log2(np.maximum(counts, 32)))
        for size in np.unique(sizes) if grouped else ():
            lengths, firsts = counts[sizes == size, None], starts[:-1][sizes == size, None]
            places = np.arange(lengths.max())
            rows, real = firsts + np.minimum(places, lengths - 1), places < lengths
            arrays = rows, real[:, None, None], np.flatnonzero(real), rows[real]
            self._groups.append([send(torch.from_numpy(each), device) for each in arrays])

    def __call__(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *_: Any,
        scaling: float | None = None,
        sliding_window: int | None = None,
        bias: Bias | None = None,
        **__: Any,
    ) -> Tensor:
        """From `[1, heads, rows, head_dim]` to `[1, rows, heads, head_dim]`."""
        attend = partial(_attend, scale=scaling, window=sliding_window, bias=bias)
        if not self._groups:
            parts = (attend(query[:, :, n], key[:, :, n], value[:, :, n]) for n in self._spans)
            return torch.cat([*parts], dim=1)
        result = value.new_empty(query.shape[2], query.shape[1], value.shape[3])
        for rows, real, kept, targets in self._groups:
            q, k, v = (each[0][:, rows].transpose(0, 1) for each in (query, key, value))
            result[targets] = attend(q, k, v, real).flatten(0, 1)[kept]
        return result[None]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None,
    window: int | None,
    bias: Bias | None,
) -> Tensor:
    length = query.shape[2]
    if window and window < length:
        places = torch.arange(length, device=query.device)
        near = (places[:, None] - places).abs() < window
        mask = near if mask is None else mask & near
    if bias:
        mask = bias(length) if mask is None else bias(length).where(mask, -torch.inf)
    shared = key.shape[1] != query.shape[1]
    return functional.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=shared
    ).transpose(1, 2)
