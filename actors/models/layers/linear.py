"""Projections of one input, in any format, and split over the ranks in either direction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from actors.adapters.lora import Lora
from actors.kernels.interface import AnyKernels
from actors.models.shard import Shard


class Product(NamedTuple):
    weight: Any  # as the kernels pack it
    order: torch.Tensor | None = None  # in which it takes the inputs


@dataclass(frozen=True, slots=True)
class Linear:
    """The results lie side by side. One product computes them all if their formats allow."""

    kernels: AnyKernels
    products: Sequence[Product]
    columns: Mapping[str, slice]  # of the result, by each projection's name
    summed_over: Shard | None = None  # if each rank has some of the inputs

    @property
    def plain(self) -> Any:
        """Its weight, if a product with that is all that it does."""
        (weight, order), *others = self.products
        return None if others or order is not None or self.summed_over else weight

    def __call__(self, x: Any, lora: Lora | None = None) -> Any:
        kernels = self.kernels
        y, *more = (
            kernels.linear(
                x if order is None else kernels.array(kernels.tensor(x)[:, order]), weight
            )
            for weight, order in self.products
        )
        if more:
            y = kernels.array(torch.cat([kernels.tensor(each) for each in (y, *more)], dim=1))
        if lora:
            lora.add(kernels.tensor(x), kernels.tensor(y), self.columns)
        if self.summed_over:
            self.summed_over.add_up(kernels.tensor(y))
        return y
