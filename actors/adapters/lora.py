"""The arithmetic of adapters: each adds a low-rank product to its own requests' rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from actors.adapters.files import AdapterError, AdapterFiles
from actors.kernels.interface import Chunk, ForwardBatch
from actors.kernels.transfer import send

# By projection: `[in, rank]`, and `[rank, out]` with the scale multiplied in.
Weights: TypeAlias = dict[str, tuple[Tensor, Tensor]]
Rows: TypeAlias = NDArray[np.int64]

NO_ADAPTER = -1  # in place of a slot


class LoRASlot(NamedTuple):
    """An adapter, and the slot on the device where it is or is to be put."""

    slot: int
    digest: str
    weights: Weights  # on the host


def read_weights(files: AdapterFiles, dtype: str) -> Weights:
    try:
        tensors = load(files.weights.read_bytes())  # not mapped, since the file may be replaced
    except (OSError, SafetensorError) as error:
        raise AdapterError(f"can't read {files.weights.name}: {error}") from None
    weights, wanted = {}, getattr(torch, dtype)
    for name, pair in files.pairs.items():
        down, up = tensors[pair.down].T.to(wanted), (tensors[pair.up].T.float() * pair.scale)
        weights[name] = down.contiguous(), up.to(wanted).contiguous()
        if not all(matrix.isfinite().all() for matrix in weights[name]):
            raise AdapterError(f"the weights of {name} are not finite in {dtype}")
    return weights


class Lora(Protocol):
    """One step's adapters."""

    def only(self, kept: Rows) -> "Lora":
        """For arrays from which all other rows were dropped."""

    def add(self, x: Tensor, y: Tensor, columns: Mapping[str, slice]) -> None:
        """Adapt `y` in place. Its `columns` hold the named projections of `x`."""


def slots_in(chunks: Sequence[Chunk]) -> dict[int, LoRASlot]:
    return {chunk.lora_slot.slot: chunk.lora_slot for chunk in chunks if chunk.lora_slot}


def slot_of_rows(chunks: Sequence[Chunk], batch: ForwardBatch) -> Rows:
    slots = [chunk.lora_slot.slot if chunk.lora_slot else NO_ADAPTER for chunk in chunks]
    return np.repeat(slots, np.diff(batch.query_start_loc))


class GroupedLora:
    """Implements `Lora`, one adapter at a time: the least arithmetic, and the most launches."""

    def __init__(self, groups: Sequence[tuple[Weights, Rows]], device: torch.device) -> None:
        self._groups, self._device = groups, device
        self._rows = [send(torch.from_numpy(rows), device) for _, rows in groups]

    def only(self, kept: Rows) -> Lora:
        groups = [(weights, np.flatnonzero(np.isin(kept, rows))) for weights, rows in self._groups]
        return GroupedLora(groups, self._device)

    def add(self, x: Tensor, y: Tensor, columns: Mapping[str, slice]) -> None:
        for (weights, _), rows in zip(self._groups, self._rows, strict=True):
            if names := [name for name in columns if name in weights]:
                own = x.index_select(0, rows)
                for name in names:
                    down, up = weights[name]
                    y[:, columns[name]].index_add_(0, rows, own @ down @ up)


class DeviceAdapters:
    """The contents of the slots that the scheduler hands out."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.own_part: Callable[[Weights], Weights] = dict  # this rank's, as a slot is filled
        self._slots: dict[int, tuple[str, Weights]] = {}

    def for_step(self, chunks: Sequence[Chunk], batch: ForwardBatch) -> Lora | None:
        if not (lora_slots := slots_in(chunks)):
            return None
        for slot, lora_slot in lora_slots.items():
            if slot not in self._slots or self._slots[slot][0] != lora_slot.digest:
                self._slots.pop(slot, None)  # first, so that both are never on the device
                self._slots[slot] = lora_slot.digest, self._copy(self.own_part(lora_slot.weights))
        owners = slot_of_rows(chunks, batch)
        groups = [(self._slots[slot][1], np.flatnonzero(owners == slot)) for slot in lora_slots]
        return GroupedLora(groups, self._device)

    def _copy(self, weights: Weights) -> Weights:
        to = self._device
        return {name: (send(down, to), send(up, to)) for name, (down, up) in weights.items()}
