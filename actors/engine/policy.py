"""Who goes first. The scheduler serves requests in rank order, and pauses from the other end."""

from bisect import insort
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from actors.engine.request import Request

Rank = tuple[Any, ...]


class Policy(Protocol):
    def rank(self, request: Request) -> Rank:
        """Lower runs first. Ranks hold still while a step is being planned."""

    def enqueue(self, request: Request) -> None:
        """A request arrived or was paused."""

    def dequeue(self, request: Request) -> None:
        """A waiting request was admitted or cancelled."""

    def waiting(self, skip: Collection[str]) -> Iterator[Request]:
        """The waiting requests in rank order, lazily. Tenants may join `skip` along the way."""

    def displace(
        self,
        request: Request,
        candidates: Sequence[Request],
        running: Collection[Request],
        size: Callable[[Request], int],
    ) -> Request | None:
        """Which candidate, if any, to pause so that `request` can start.

        The candidates are running and rank after it, in order. `size` measures what is short.
        """

    def left_wanting(self, running: Iterable[Request], blocked: Collection[str]) -> None:
        """A step was planned without all that `running` wanted. `blocked` hit their own limits."""

    def charge(self, computed: Mapping[str, int]) -> None:
        """Each tenant's tokens in a step that has ended."""

    def charge_remote(self, computed: Mapping[str, int]) -> None:
        """Each tenant's tokens on the pool's other replicas, since the last call."""


class FirstComeFirstServed:
    """Ignores tenants and tiers. The oldest request is never paused for another."""

    def __init__(self) -> None:
        self._queue: list[Request] = []

    def rank(self, request: Request) -> Rank:
        return (request.arrival,)

    def enqueue(self, request: Request) -> None:
        insort(self._queue, request, key=self.rank)

    def dequeue(self, request: Request) -> None:
        self._queue.remove(request)

    def waiting(self, skip: Collection[str]) -> Iterator[Request]:
        return (request for request in self._queue if request.order.tenant not in skip)

    def displace(self, request: Request, *_: object, **__: object) -> None:
        return None

    def left_wanting(self, running: Iterable[Request], blocked: Collection[str]) -> None:
        pass

    def charge(self, computed: Mapping[str, int]) -> None:
        pass

    def charge_remote(self, computed: Mapping[str, int]) -> None:
        pass
