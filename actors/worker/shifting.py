"""Moves cached KV to other positions, by turning its keys through the difference."""

from collections.abc import Callable, Sequence

import torch

from actors.engine.plan import ShiftBlocks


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
        return block.to(pages.device), slice(None), offset.to(pages.device)

    source, target = slots(shift.blocks, offsets), slots(table, shift.target + offsets)
    for layer in pages:
        keys, values = layer[:, 0], layer[:, 1]
        if layout == "transposed-keys":
            keys = keys.flatten(2).unflatten(2, (head_dim, block_size)).transpose(2, 3)
        keys[target] = turn(keys[source], shift.target - shift.source)
        values[target] = values[source]
