"""An image as a step sees it: where its tokens are, and its features once they are known."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from actors.kernels.interface import ForwardBatch
from actors.models.pixels import Grid, Pixels


@dataclass(eq=False)
class Features:
    """The tower's output for one image, on the host. Requests with that image share it."""

    grid: Grid | None
    tokens: int
    tile_tokens: int
    tiles: dict[int, Tensor] = field(default_factory=dict)  # those encoded so far

    def tiles_of(self, tokens: range) -> range:
        size = self.tile_tokens
        return range(tokens.start // size, -(-tokens.stop // size)) if tokens else range(0)

    def missing(self, tokens: range) -> list[int]:
        return [tile for tile in self.tiles_of(tokens) if tile not in self.tiles]


@dataclass(eq=False)
class PromptImage:
    places: NDArray[np.int64]  # its tokens' positions in the prompt, ascending
    features: Features
    # Only on rank 0:
    pixels: Pixels | None = None  # until the request is past it, and if it was thought to need them
    decode: Callable[[], Pixels] | None = None  # in case it needs them after all
    started: Callable[[], object] | None = None  # told when its request is first in a step

    def among(self, start: int, stop: int) -> range:
        """Which of its tokens are at these positions."""
        return range(*self.places.searchsorted([start, stop]))

    def outline(self) -> "PromptImage":
        """What the other ranks need."""
        known = self.features
        return PromptImage(self.places, Features(known.grid, known.tokens, known.tile_tokens))


class Piece(NamedTuple):
    """The part of an image that is in a step."""

    image: PromptImage
    tokens: range  # of the image's
    rows: NDArray[np.int64]  # of the batch


def pieces_of(batch: ForwardBatch) -> Iterator[Piece]:
    for chunk, first in zip(batch.chunks, batch.query_start_loc, strict=False):
        for image in chunk.images:
            if tokens := image.among(chunk.start, chunk.stop):
                places = image.places[tokens.start : tokens.stop]
                yield Piece(image, tokens, places + (first - chunk.start))


def grid_positions(batch: ForwardBatch) -> NDArray[np.int64]:
    """`[4, rows]`: each row's place in its sequence, and then its time, height and width.

    An image takes up as many positions as its longer side has tokens, so what follows moves back.
    """
    positions, starts = np.tile(batch.positions, (4, 1)), batch.query_start_loc
    for chunk, first, last in zip(batch.chunks, starts, starts[1:], strict=False):
        own, saved = positions[1:, first:last], 0
        for image in chunk.images:
            (height, width), start = image.features.grid, int(image.places[0])
            if tokens := image.among(chunk.start, chunk.stop):
                index = np.arange(tokens.start, tokens.stop)
                offsets = np.stack([0 * index, *divmod(index, width)])
                own[:, image.places[index] - chunk.start] = start - saved + offsets
            fewer = height * width - max(height, width)
            own[:, max(0, start + height * width - chunk.start) :] -= fewer
            saved += fewer
    return positions
