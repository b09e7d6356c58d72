"""One rank's share of a model that is split over several devices."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, distributed

# A wide layer is cut at a multiple of the first that suits it, to keep groups of weights whole.
_EVEN_UNIT = 32  # Equal parts that are multiples of this are better still.
_UNITS = 128, 64, 32, 16, 8, 2, 1


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def heads(self, count: int, head_dim: int = 1) -> range:
        """Its heads' features. With fewer heads than ranks, neighbours have the same one."""
        first = count * self.rank // self.size
        return range(first * head_dim, (first + max(1, count // self.size)) * head_dim)

    def features(self, count: int) -> range:
        return self._parts(count)[self.rank]

    def add_up(self, tensor: Tensor) -> None:
        """In place, over all ranks."""
        if self.size > 1:
            distributed.all_reduce(tensor)

    def largest(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor

    def gather(self, tensor: Tensor, count: int) -> Tensor:
        """`[rows, count]`, from each rank's `features` of it."""
        if self.size == 1:
            return tensor
        widths = list(map(len, self._parts(count)))
        padded = torch.nn.functional.pad(tensor, (0, max(widths) - tensor.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        distributed.all_gather(parts, padded)
        return torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], dim=1)

    def _parts(self, count: int) -> list[range]:
        if count % (_EVEN_UNIT * self.size) == 0:
            unit = count // self.size
        else:
            unit = next((n for n in _UNITS if count % n == 0 and count // n >= self.size), 1)
        cuts = [count // unit * rank // self.size * unit for rank in range(self.size + 1)]
        return [range(start, stop) for start, stop in pairwise(cuts)]
