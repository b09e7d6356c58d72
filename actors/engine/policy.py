"""Who goes first. The scheduler serves requests in rank order, and preempts from the other end."""

from bisect import insort
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from actors.engine.request import RequestState

Rank = tuple[Any, ...]


class Policy(Protocol):
    def rank(self, request: RequestState) -> Rank:
        """Lower runs first. Ranks hold still while a step is being planned."""

    def enqueue(self, request: RequestState) -> None:
        """A request arrived or was preempted."""

    def dequeue(self, request: RequestState) -> None:
        """A waiting request was admitted or cancelled."""

    def waiting(self, skip: Collection[str]) -> Iterator[RequestState]:
        """The waiting requests in rank order, lazily. Tenants may join `skip` along the way."""

    def displace(
        self,
        request: RequestState,
        candidates: Sequence[RequestState],
        running: Collection[RequestState],
        size: Callable[[RequestState], int],
    ) -> RequestState | None:
        """Which candidate, if any, to preempt so that `request` can start.

        The candidates are running and rank after it, in order. `size` measures what is short.
        """

    def left_wanting(self, running: Iterable[RequestState], blocked: Collection[str]) -> None:
        """A step was planned without all that `running` wanted. `blocked` hit their own limits."""

    def charge(self, computed: Mapping[str, int]) -> None:
        """Each tenant's tokens in a step that has ended."""

    def charge_remote(self, computed: Mapping[str, int]) -> None:
        """Each tenant's tokens on the pool's other replicas, since the last call."""

    def forget(self, tenant: str) -> None:
        """It is no longer a tenant here, and has no request."""


class FirstComeFirstServed:
    """Ignores tenants and tiers. The oldest request is never preempted for another."""

    def __init__(self) -> None:
        self._queue: list[RequestState] = []

    def rank(self, request: RequestState) -> Rank:
        return (request.arrival,)

    def enqueue(self, request: RequestState) -> None:
        insort(self._queue, request, key=self.rank)

    def dequeue(self, request: RequestState) -> None:
        self._queue.remove(request)

    def waiting(self, skip: Collection[str]) -> Iterator[RequestState]:
        return (request for request in self._queue if request.tenant not in skip)

    def displace(self, request: RequestState, *_: object, **__: object) -> None:
        return None

    def left_wanting(self, running: Iterable[RequestState], blocked: Collection[str]) -> None:
        pass

    def charge(self, computed: Mapping[str, int]) -> None:
        pass

    def charge_remote(self, computed: Mapping[str, int]) -> None:
        pass

    def forget(self, tenant: str) -> None:
        pass
