"""Adapters in fixed slots, applied with the same launches whichever rows have which of them.

Every row is multiplied by all the slots' first matrices at once, and all but its own slot's share
of the result is zeroed. That is spare arithmetic, but in products that a graph can capture.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from actors.adapters.lora import Lora, LoRASlot, Rows, Weights, slot_of_rows, slots_in
from actors.kernels.interface import Chunk, ForwardBatch
from actors.kernels.transfer import send

MOST_RANKS = 1024  # of all slots together: it adds over a third to an 8B model's arithmetic


class StackedAdapters:
    """For each projection, `[slots * rank, in]` and `[slots * rank, out]`, which never move."""

    def __init__(
        self, linears: Mapping[str, tuple[int, int]], slots: int, rank: int, like: Tensor
    ) -> None:
        self._rank, self._digests = rank, dict[int, str]()
        self.own_part: Callable[[Weights], Weights] = dict  # this rank's, as a slot is filled
        self.column_slots = torch.arange(slots * rank, device=like.device) // rank
        self.weights = {
            name: (like.new_zeros(slots * rank, inputs), like.new_zeros(slots * rank, outputs))
            for name, (outputs, inputs) in linears.items()
        }

    def for_step(self, chunks: Sequence[Chunk], batch: ForwardBatch) -> "StackedLora | None":
        if not (lora_slots := slots_in(chunks)):
            return None
        for slot, adapter in lora_slots.items():
            if self._digests.get(slot) != adapter.digest:
                self._load(adapter)
        slots = torch.from_numpy(slot_of_rows(chunks, batch))
        return StackedLora(self, send(slots, self.column_slots.device))

    def _load(self, adapter: LoRASlot) -> None:
        self._digests.pop(adapter.slot, None)  # in case this fails halfway
        weights = self.own_part(adapter.weights)
        for name, stacks in self.weights.items():
            down, up = (stack.narrow(0, adapter.slot * self._rank, self._rank) for stack in stacks)
            down.zero_()  # Nothing of the slot's last adapter may stay.
            up.zero_()
            if pair := weights.get(name):
                rank = len(pair[1])
                down[:rank], up[:rank] = send(pair[0], up.device).T, send(pair[1], up.device)
        self._digests[adapter.slot] = adapter.digest


class StackedLora:
    """Implements `Lora`. `slots` has each row's slot, on the device."""

    def __init__(self, adapters: StackedAdapters, slots: Tensor) -> None:
        self._adapters, self.slots = adapters, slots
        self._foreign = slots[:, None] != adapters.column_slots

    def only(self, kept: Rows) -> Lora:
        rows = send(torch.from_numpy(kept), self.slots.device)
        return StackedLora(self._adapters, self.slots[rows])

    def add(self, x: Tensor, y: Tensor, columns: Mapping[str, slice]) -> None:
        for name, own in columns.items():
            down, up = self._adapters.weights[name]
            # Filled, not multiplied by 0, since another tenant's adapter may overflow on this row.
            y[:, own].addmm_((x @ down.T).masked_fill_(self._foreign, 0), up)
