"""Which pools get the devices when not all fit. Those that may go to zero take turns."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cluster.control.hardware import Sizes
from cluster.control.sizing import allot

IDLE_SECONDS = 2.0  # without a caller, after which a pool gives way at once
TURN_SECONDS = 30.0  # that a busy pool serves before it gives way, or as long as it took to start
LONGEST_TURN_SECONDS = 120.0
UNPLACED_SECONDS = 15.0  # between two pools that give way to one which Ray can't place

Fits = Callable[[Sizes], bool]


class Claim(NamedTuple):
    """What is known of a pool."""

    target: int
    minimum: int
    current: int = 0  # the replicas that Serve has been asked for
    ready: bool = False
    active_at: float = -math.inf  # when it last had a caller
    waiting: bool = False  # whether a request waits, with no replica to serve it
    failed: bool = False  # to load its model
    unplaced: bool = False  # by Ray, which may have scattered the others, or have other work


@dataclass
class _Turn:
    began: float
    ends: float = math.inf  # known once the pool is ready


class Turns:
    """Room goes to minimums, then to one replica of each pool in its turn, and then to growth.

    A pool that has failed to load gets only what is left after that.
    """

    def __init__(self) -> None:
        self.gave_way: set[str] = set()  # in the last call
        self._turns: dict[str, _Turn] = {}
        self._queue: list[str] = []
        self._left_at: dict[str, float] = {}
        self._unplaced_at, self._is_new = -math.inf, True

    def allot(self, claims: Mapping[str, Claim], fits: Fits, now: float) -> dict[str, int]:
        """The replicas that each pool is given."""
        sound = {pool: claim for pool, claim in claims.items() if not claim.failed}
        least = {pool: min(claim.target, claim.minimum) for pool, claim in sound.items()}
        floors = allot(least, {}, {pool: claim.current for pool, claim in sound.items()}, fits)
        self.gave_way = set()
        self._follow({p: c for p, c in sound.items() if c.target and not c.minimum}, now)
        self._yield_to_minimums(sound, floors, fits, now)
        self._yield_to_unplaced(sound, now)
        self._serve_queue(sound, floors, fits, now)

        given = floors | dict.fromkeys(self._turns, 1)
        targets = {pool: claims[pool].target if size else 0 for pool, size in given.items()}
        given = allot(targets, given, given, fits)
        retries = {pool: claim.target for pool, claim in claims.items() if claim.failed}
        return allot(given | retries, given, given, fits)

    def _follow(self, claims: Mapping[str, Claim], now: float) -> None:
        """Bring the turns and the queue up to date with the pools that want one."""
        self._turns = {pool: turn for pool, turn in self._turns.items() if pool in claims}
        self._left_at = {pool: at for pool, at in self._left_at.items() if pool in claims}
        self._queue = [pool for pool in self._queue if pool in claims]
        for pool, claim in claims.items():
            if turn := self._turns.get(pool):
                if claim.ready and turn.ends == math.inf:
                    turn.ends = now + min(max(TURN_SECONDS, now - turn.began), LONGEST_TURN_SECONDS)
            elif claim.current and self._is_new:  # An earlier supervisor gave it its turn.
                self._turns[pool] = _Turn(now)
            elif pool not in self._queue and claim.active_at >= self._left_at.get(pool, -math.inf):
                self._queue.append(pool)
        self._is_new = False

    def _yield_to_minimums(
        self, claims: Mapping[str, Claim], floors: Sizes, fits: Fits, now: float
    ) -> None:
        sizes = dict(floors)
        for pool in sorted(self._turns, key=lambda pool: -claims[pool].active_at):
            if fits(sizes | {pool: 1}):
                sizes[pool] = 1
            else:
                self._end(pool, now)

    def _yield_to_unplaced(self, claims: Mapping[str, Claim], now: float) -> None:
        stuck = any(claim.unplaced and claim.waiting for claim in claims.values())
        if stuck and now - self._unplaced_at >= UNPLACED_SECONDS:
            idle, due = self._dispensable(claims, now)
            if pool := next((pool for pool in idle + due if claims[pool].ready), None):
                self._unplaced_at = now
                self._end(pool, now)

    def _serve_queue(
        self, claims: Mapping[str, Claim], floors: Sizes, fits: Fits, now: float
    ) -> None:
        for pool in self._queue.copy():
            least = {**floors, **dict.fromkeys([*self._turns, pool], 1)}
            grown = {
                each: max(size, min(claims[each].current, claims[each].target))
                for each, size in least.items()
                if size
            }
            idle, due = self._dispensable(claims, now) if claims[pool].waiting else ([], [])
            # An idle pool goes before a busy one shrinks, and that before a busy one goes.
            leaving = _make_room(grown, idle, fits)
            leaving = _make_room(least, idle + due, fits) if leaving is None else leaving
            if leaving is not None:
                for each in leaving:
                    self._end(each, now)
                self._queue.remove(pool)
                self._turns[pool] = _Turn(now)
            elif claims[pool].waiting and fits({**floors, pool: 1}):
                return  # Or smaller models, each with a fresh turn, could keep it out for ever.

    def _dispensable(self, claims: Mapping[str, Claim], now: float) -> tuple[list[str], list[str]]:
        """The idle pools, and the busy ones whose turn is over, each with the longest first."""
        settled = {pool: turn for pool, turn in self._turns.items() if turn.began < now}
        idle = [pool for pool in settled if now - claims[pool].active_at >= IDLE_SECONDS]
        due = [pool for pool, turn in settled.items() if turn.ends <= now and pool not in idle]
        idle.sort(key=lambda pool: claims[pool].active_at)
        return idle, sorted(due, key=lambda pool: settled[pool].ends)

    def _end(self, pool: str, now: float) -> None:
        del self._turns[pool]
        self._left_at[pool] = now
        self.gave_way.add(pool)


def _make_room(sizes: Sizes, candidates: list[str], fits: Fits) -> list[str] | None:
    """Those that must go for the rest to fit, the first for choice. None if all aren't enough."""
    kept = {pool: size for pool, size in sizes.items() if pool not in candidates}
    if not fits(kept):
        return None
    for pool in reversed(candidates):
        if fits(kept | {pool: sizes[pool]}):
            kept[pool] = sizes[pool]
    return [pool for pool in candidates if pool not in kept]
