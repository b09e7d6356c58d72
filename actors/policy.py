"""Who goes first. The scheduler serves requests in rank order, and pauses from the other end."""

from bisect import insort
from collections.abc import Iterator
from typing import Protocol

from actors.request import Request

Rank = tuple[float, ...]


class Policy(Protocol):
    def rank(self, request: Request) -> Rank:
        """Lower runs first. Ranks hold still while a step is being planned."""

    def enqueue(self, request: Request) -> None:
        """A request arrived or was paused."""

    def dequeue(self, request: Request) -> None:
        """A waiting request was admitted or cancelled."""

    def waiting(self) -> Iterator[Request]:
        """The waiting requests in rank order, lazily: a step may look at only the first few."""


class FirstComeFirstServed:
    """The oldest request is never paused for another, so every request ends."""

    def __init__(self) -> None:
        self._queue: list[Request] = []

    def rank(self, request: Request) -> Rank:
        return (request.arrival,)

    def enqueue(self, request: Request) -> None:
        insort(self._queue, request, key=self.rank)

    def dequeue(self, request: Request) -> None:
        self._queue.remove(request)

    def waiting(self) -> Iterator[Request]:
        return iter(self._queue)
