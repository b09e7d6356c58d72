"""Foresees how long a new request would queue, so that a hopeless one is refused at once."""

import math
from collections import deque

SAMPLES = 16  # gaps. Until there are as many, the missing ones count as 0.


class Backlog:
    """One tenant's choices of one service tier that have no token yet."""

    def __init__(self) -> None:
        self.queued = 0
        self._gaps: deque[float] = deque(maxlen=4 * SAMPLES)  # between two starts
        self._last_start = -math.inf

    def start(self, arrived: float, now: float) -> None:
        if arrived <= self._last_start:  # Otherwise the gap tells of arrivals, and not of capacity.
            self._gaps.append(now - self._last_start)
        self._last_start = now
        self.leave(1)

    def leave(self, choices: int) -> None:
        self.queued -= choices
        if not self.queued:  # The next burst may be of other prompts.
            self._gaps.clear()

    def wait(self) -> float:
        """Seconds, at the pace of the latest starts."""
        return self.queued * sum(self._gaps) / max(len(self._gaps), SAMPLES)
