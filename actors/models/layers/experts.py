"""A mixture of experts. Rows are sorted by expert on the device, and nothing waits for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from actors.adapters.lora import Lora
from actors.kernels.interface import AnyKernels
from actors.models.layers.linear import Linear
from actors.models.shard import Shard


@dataclass(frozen=True, slots=True)
class Experts:
    """Each rank has a part of every expert's width."""

    kernels: AnyKernels
    shard: Shard
    numbers: Tensor  # of the experts, on the device
    gate_up: Any  # as `Kernels.pack_experts` gives them
    down: Any
    activation: Callable[[Any], Any]

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Each row's sum over its `chosen` experts. The last two are `[rows, experts a row]`."""
        kernels, (experts, order) = self.kernels, chosen.flatten().sort(stable=True)
        ends = kernels.array(torch.searchsorted(experts, self.numbers, right=True))
        y = kernels.array(x.index_select(0, order // chosen.shape[1]))
        y = self.activation(kernels.grouped_linear(y, self.gate_up, ends))
        y = kernels.tensor(kernels.grouped_linear(y, self.down, ends))
        y = torch.empty_like(y).index_copy_(0, order, y).unflatten(0, chosen.shape)
        self.shard.add_up(total := y.mul_(weights[:, :, None]).sum(1))
        return total  # type: ignore[no-any-return]


@dataclass(frozen=True, slots=True)
class MLP:
    gate_up: Linear
    down: Linear

    def __call__(self, x: Any, lora: Lora | None) -> Any:
        return self.down(self.down.kernels.swiglu(self.gate_up(x, lora)), lora)


@dataclass(frozen=True, slots=True)
class FusedMoE:
    router: Linear
    experts: Experts
    chosen: int  # experts for each row
    normalized: bool  # whether their weights add up to 1
    shared: MLP | None = None  # that every row passes through too
    shared_gate: Linear | None = None

    def __call__(self, x: Any, lora: Lora | None) -> Any:
        tensor = self.experts.kernels.tensor
        weights, chosen = tensor(self.router(x)).softmax(1, dtype=torch.float32).topk(self.chosen)
        if self.normalized:
            weights /= weights.sum(1, keepdim=True)
        y = self.experts(tensor(x), chosen, weights)
        if self.shared:
            gate = tensor(self.shared_gate(x, lora)).sigmoid() if self.shared_gate else 1
            y += gate * tensor(self.shared(x, lora))
        return self.experts.kernels.array(y)
