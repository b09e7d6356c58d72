"""Learns from one tenant's traffic which prompts are continued, and after how long.

A request leaves a mark three quarters into its new blocks. A later prompt that has the mark is its
next turn, whether or not the blocks were still cached. Requests are of one kind if they are at the
same turn and add about as many blocks. Each kind gets the lifetime at which keeping its blocks any
longer would earn fewer hits than the same room earns elsewhere.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache.keys import BlockHash
from cache.latest import Latest

TURNS, SIZES = 4, 12  # A size is twice the one before, and the last of each has no end.
REMEMBERED, REFIT_EVERY = 16_384, 128  # requests
AGES = np.array([0, *2 ** np.arange(-3, 14.5, 0.5)])  # seconds, at which the bins meet
PRIOR_RETURNS = 8.0  # that a kind must show in a bin to count as much as the expected rate


class _Mark(NamedTuple):
    number: int  # of its request
    sender: str
    turn: int
    blocks: int


class Returns:
    def __init__(self) -> None:
        self._marks, self._count = Latest[BlockHash, _Mark](REMEMBERED), 0
        # A ring of requests: the kind, the blocks, when it came, and how much later it came back.
        self._requests: NDArray[np.float64] = np.empty((0, 4))
        self._sooner: NDArray[np.float64] = np.zeros(TURNS * SIZES)

    def observe(
        self, sender: str, keys: Sequence[BlockHash], cached: int, capacity: int, now: float
    ) -> float:
        """Returns how many seconds sooner than the best kind's this prompt's blocks should go.

        `cached` of `keys` were found, and the tenant has room for `capacity` blocks. A `sender`'s
        further choices and attempts are no new turns.
        """
        turn, found = 0, next(filter(self._marks.__contains__, reversed(keys)), None)
        if found and (mark := self._marks[found]).number >= self._count - REMEMBERED:
            earlier = self._requests[mark.number % REMEMBERED]
            if mark.sender == sender:
                return float(self._sooner[int(earlier[0])])
            del self._marks[found]
            earlier[3], turn = now - earlier[2], mark.turn + 1
            cached = max(cached, min(mark.blocks, len(keys)))
        if not keys or (cached == len(keys) and not turn):
            return 0.0
        size = min((len(keys) - cached).bit_length(), SIZES - 1)
        kind, place = min(turn, TURNS - 1) * SIZES + size, (cached + 3 * len(keys) - 3) // 4
        if self._count == len(self._requests) < REMEMBERED:
            self._requests = np.resize(self._requests, (max(REFIT_EVERY, 2 * self._count), 4))
        self._requests[self._count % REMEMBERED] = kind, len(keys), now, np.inf
        self._marks.put(keys[place], _Mark(self._count, sender, turn, len(keys)))
        self._count += 1
        if not self._count % REFIT_EVERY:
            kept = lifetimes(self._requests[: self._count], capacity, now)
            self._sooner = kept.max() - kept
        return float(self._sooner[kind])


def lifetimes(requests: NDArray[np.float64], capacity: int, now: float) -> NDArray[np.float64]:
    """The seconds for each kind that give the most hits, with `capacity` blocks kept on average.

    They are all equal if everything that was seen would fit.
    """
    kinds, blocks, came, back = requests.T
    if blocks.sum() <= capacity:
        return np.zeros(TURNS * SIZES)
    kinds, span = kinds.astype(int), max(now - came.min(), AGES[1])
    hazard = _hazards(kinds, np.minimum(back, now - came), np.isfinite(back))
    widths = np.diff(np.minimum(AGES, span))
    waiting = np.exp(-np.cumsum(np.pad(hazard * widths, ((0, 0), (1, 0))), axis=1))
    hits = 1 - waiting
    stay = np.cumsum(np.pad(waiting[:, :-1] * widths, ((0, 0), (1, 0))), axis=1)
    arriving = np.bincount(kinds, blocks, TURNS * SIZES) / span
    prices = np.geomspace(1e-6, 10, 256)[:, None, None]  # in hits, for a second of room
    best = (hits - prices * stay).argmax(axis=2)
    used = np.take_along_axis(stay.T, best, axis=0) @ arriving
    return np.asarray(np.minimum(AGES, span)[best[np.argmax(used <= capacity)]])


def _hazards(
    kinds: NDArray[np.int64], watched: NDArray[np.float64], returned: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """For each kind and bin of age, the returns per second among those that are still awaited.

    Where a kind has little to show, it follows the whole traffic's curve, at its own height.
    """
    bins = len(AGES) - 1
    watched = watched.clip(0, AGES[-1])
    last = np.searchsorted(AGES, watched, side="right").clip(1, bins) - 1

    def total(weights: NDArray[np.generic] | None) -> NDArray[np.float64]:
        counts = np.bincount(kinds * bins + last, weights, TURNS * SIZES * bins)
        return counts.reshape(-1, bins).astype(float)

    returns, ending = total(returned), total(None)
    beyond = ending.sum(axis=1, keepdims=True) - ending.cumsum(axis=1)
    seconds = total(watched - AGES[last]) + beyond * np.diff(AGES)
    common = returns.sum(axis=0) / seconds.sum(axis=0).clip(1e-9)
    height = (returns.sum(axis=1) + PRIOR_RETURNS) / (seconds @ common + PRIOR_RETURNS)
    usual = height[:, None] * common
    return np.asarray(usual * (returns + PRIOR_RETURNS) / (usual * seconds + PRIOR_RETURNS))
