"""Where in a block each layer's KV, and each recurrent state, lies."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from actors.config import EngineSettings
from actors.kernels.interface import AnyKernels, Chunk, ForwardBatch
from actors.kernels.kv import page_dtype
from actors.models.interface import LayerCache
from actors.models.states import States
from cache.checkpoints import KVCacheSpec
from cache.pages import PageShape, allocate_pages

MOST_WINDOW_GROUPS = 12  # Each is a block table for every request.
ALIGNMENT = 64  # bytes, of each layer's part of a block


class Cached(Protocol):
    @property
    def caches(self) -> Sequence[LayerCache]: ...

    @property
    def state_bytes(self) -> Sequence[int]: ...


class Place(NamedTuple):
    group: int  # 0 is the chain
    offset: int  # in bytes
    shape: tuple[int, ...]


class Layout:
    """A block holds all the layers of one group. See `cache.checkpoints` for what the groups are.

    A model with only a chain of equal layers is *plain*: its pages are as `allocate_pages` gives
    them. Any other's are rows of bytes, of which each layer has a strided view.
    """

    def __init__(
        self, model: Cached, block_size: int, dtype: torch.dtype, frees_below: int = 0
    ) -> None:
        """The KV that a window has passed is freed if the window is shorter than `frees_below`."""
        self.block_size, self.dtype, caches = block_size, dtype, model.caches
        shapes = [self._shape(cache) for cache in caches]
        self._sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
        windows = {n: c.window for n, c in enumerate(caches) if 0 < (c.window or 0) < frees_below}
        uniform = len(set(shapes)) == 1 and not caches[0].latent
        self.is_plain = uniform and not windows and not model.state_bytes
        sizes = self._sizes if self.is_plain else [_round_up(n, ALIGNMENT) for n in self._sizes]
        groups = _grouped(sizes, [*windows])
        self.block_bytes, places = sum(sizes[layer] for layer in groups[0]), {}
        for number, group in enumerate(groups):
            for layer, offset in zip(group, accumulate([0, *map(sizes.__getitem__, group)])):  # noqa: B905
                places[layer] = Place(number, offset, shapes[layer])
        self.places = [places[layer] for layer in range(len(caches))]
        self._unit = math.gcd(self.block_bytes, 4096)  # in which states are gathered
        ends = [0, *accumulate(-(-size // self._unit) for size in model.state_bytes)]
        self._states = [range(start, stop) for start, stop in pairwise(ends)]
        window = max((windows[layer] or 0 for group in groups[1:] for layer in group), default=0)
        self.spec = KVCacheSpec(
            len(groups) - 1,
            -(-window // block_size),
            -(-ends[-1] * self._unit // self.block_bytes),
        )

    @classmethod
    def of(cls, model: Cached, settings: EngineSettings) -> Self:
        """For settings with nothing left on auto."""
        (dtype,) = {page_dtype(settings, cache.head_dim) for cache in model.caches}
        # A window of over half the context would free little, and make hits rarer.
        frees_below = 0 if settings.sliding_windows == "keep" else settings.max_model_len // 2 + 1
        return cls(model, settings.block_size, dtype, frees_below)

    def allocate(self, blocks: int, device: torch.device) -> Tensor:
        """Zeroed pages. Other code may only move whole blocks, `pages[:, block]`."""
        if self.is_plain:
            _, kv_heads, _, width = self.places[0].shape
            head_dim = 2 * width - PageShape(1, 1, 1, width, self.dtype).width
            shape = PageShape(len(self.places), kv_heads, self.block_size, head_dim, self.dtype)
            return allocate_pages(shape, blocks, device)
        rows = PageShape(1, 1, 1, self.block_bytes // 8, torch.float32)
        return allocate_pages(rows, blocks, device).view(torch.uint8).view(1, blocks, 1, 1, -1)

    def arrays(self, pages: Tensor, kernels: AnyKernels) -> list[Any]:
        """Each layer's pages, as the kernels take them."""
        if self.is_plain:
            return [kernels.array(layer) for layer in pages]
        rows = pages.view(pages.shape[1], -1)
        return [
            kernels.pages(rows[:, offset : offset + size].view(self.dtype).unflatten(1, shape))
            for (_, offset, shape), size in zip(self.places, self._sizes, strict=True)
        ]

    def complete(self, batch: ForwardBatch, pages: Tensor) -> None:
        """Give a batch the tables of its windowed layers, and its states."""
        if groups := range(self.spec.window_groups):
            tables = ([replace(c, blocks=c.window_tables[n]) for c in batch.chunks] for n in groups)
            own = [replace(batch), *(ForwardBatch.pack(each, self.block_size) for each in tables)]
            batch.layers = [own[place.group] for place in self.places]
        if self._states:
            batch.states = States(pages, self._unit, self._states, batch.chunks)

    def trial_pages(self, blocks: int, device: torch.device) -> Tensor:
        """For chunks that use so many blocks, and that `furnish` has given the rest."""
        spec = self.spec
        return self.allocate(blocks * (1 + spec.window_groups) + spec.state_blocks, device)

    def furnish(self, chunk: Chunk) -> Chunk:
        blocks, groups = max(chunk.blocks) + 1, range(1, 1 + self.spec.window_groups)
        chunk.window_tables = [[block + n * blocks for block in chunk.blocks] for n in groups]
        state = range(blocks * groups.stop, blocks * groups.stop + self.spec.state_blocks)
        chunk.state_blocks = state, state
        return chunk

    def _shape(self, cache: LayerCache) -> tuple[int, ...]:
        width = PageShape(1, 1, 1, cache.head_dim, self.dtype).width
        return 1 if cache.latent else 2, cache.kv_heads, self.block_size, width


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _grouped(sizes: Sequence[int], windowed: Sequence[int]) -> list[list[int]]:
    """The chain's layers, and then groups of windowed ones that are no larger.

    If too few layers attend to everything, the first windowed ones join the chain.
    """
    groups = [[layer for layer in range(len(sizes)) if layer not in windowed]]
    room, left = sum(sizes[layer] for layer in groups[0]), 0
    for layer in windowed:
        if sizes[layer] > left:
            groups.append([])
            left = room
        groups[-1].append(layer)
        left -= sizes[layer]
        if left < 0 or len(groups) > 1 + MOST_WINDOW_GROUPS:
            return _grouped(sizes, windowed[1:])
    return groups
