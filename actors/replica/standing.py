"""What a replica tells the routers: how fast it has lately been, and where its cache has room."""

from collections.abc import Mapping
from typing import NamedTuple

HALF_LIFE_SECONDS, LEAST_MEASURED_SECONDS = 20.0, 2.0


class Standing(NamedTuple):
    """Times are seconds for one token, and 0 until they have been measured."""

    prefill: float = 0.0  # at the start of a prompt
    host: float = 0.0
    disk: float = 0.0
    room: Mapping[str, int] = {}  # blocks that a tenant can add before it evicts its own
    capacity: Mapping[str, int] = {}  # blocks that a tenant can keep, in all tiers


class PrefillSpeed:
    """It forgets, so that a replica which was avoided for being slow gets another try."""

    def __init__(self) -> None:
        self._seconds = self._work = 0.0
        self._last = 0.0, 0.0, 0.0

    def read(self, seconds: float, work: float, now: float) -> float:
        """`Standing.prefill`, from the totals since the replica started."""
        (old_seconds, old_work, then), self._last = self._last, (seconds, work, now)
        fade = 0.5 ** ((now - then) / HALF_LIFE_SECONDS)
        self._seconds = fade * self._seconds + seconds - old_seconds
        self._work = fade * self._work + work - old_work
        return self._seconds / self._work if self._seconds >= LEAST_MEASURED_SECONDS else 0.0
