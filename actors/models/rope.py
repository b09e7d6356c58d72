"""Rotary position embeddings: turning a step's queries and keys, and cached keys that move."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from actors.engine.plan import ShiftBlocks
from actors.kernels.transfer import send


class Rope:
    def __init__(self, config: Any, head_dim: int, device: torch.device) -> None:
        scaling = config.rope_parameters["rope_type"]
        if scaling == "default":
            exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
            frequencies, self._gain = 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
        else:
            frequencies, self._gain = ROPE_INIT_FUNCTIONS[scaling](config)
        self._frequencies: torch.Tensor = frequencies.to(device)

    def rotation(self, positions: torch.Tensor) -> torch.Tensor:
        """Float32 `[rows, head_dim]`, as `Kernels.rope_store` takes it."""
        angles = send(positions, self._frequencies.device)[:, None] * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self._gain

    def turn(self, keys: torch.Tensor, distance: int) -> torch.Tensor:
        """Rotated `[..., head_dim]` keys, as they would be `distance` positions later."""
        angles = distance * self._frequencies.double()
        cos, sin = angles.cos().float(), angles.sin().float()
        low, high = keys.float().chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(keys.dtype)


def shift_kv(
    pages: torch.Tensor,
    layout: str,
    table: Sequence[int],
    shift: ShiftBlocks,
    turn: Callable[[torch.Tensor, int], torch.Tensor],
) -> None:
    """Fill positions of the request whose block table this is."""
    block_size, head_dim = pages.shape[-2:]
    offsets = torch.arange(len(shift.blocks) * block_size)

    def slots(blocks: object, positions: torch.Tensor) -> tuple[torch.Tensor, slice, torch.Tensor]:
        block, offset = torch.tensor(blocks)[positions // block_size], positions % block_size
        return send(block, pages.device), slice(None), send(offset, pages.device)

    source, target = slots(shift.blocks, offsets), slots(table, shift.target + offsets)
    for layer in pages:
        keys, values = layer[:, 0], layer[:, 1]
        if layout == "transposed-keys":
            keys = keys.flatten(2).unflatten(2, (head_dim, block_size)).transpose(2, 3)
        keys[target] = turn(keys[source], shift.target - shift.source)
        values[target] = values[source]
