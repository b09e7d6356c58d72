"""What this gateway itself has sent to a replica, counted at once, as load and as warmth.

The directory hears of a block only after it is computed, so without this a burst of requests on
one document would scatter. It is also all there is to route by while Redis is away.
"""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence

from cache.keys import Key
from cluster.routing.protocols import Candidate, Request

DIRECTORY_LAG_SECONDS = 1.0


class Ledger:
    def __init__(self, replica: str, total_blocks: int) -> None:
        self._replica, self._total_blocks = replica, total_blocks
        self._queued: dict[str, int] = {}  # per request in flight, its tokens still to prefill
        self._queued_tokens: Counter[str] = Counter()  # by tenant
        self._elsewhere = 0, 0  # requests and queued tokens from other gateways
        self._in_flight: Counter[Key] = Counter()
        self._served: OrderedDict[Key, float] = OrderedDict()  # and when; evicted like the pool

    @property
    def requests(self) -> int:
        return len(self._queued)

    def candidate(self, request: Request, listed: int | None, now: float) -> Candidate:
        """`listed` is the directory's count of matching blocks, or None if it didn't answer."""
        since = float("-inf") if listed is None else now - DIRECTORY_LAG_SECONDS
        blocks = max(
            listed or 0,
            _leading(request.keys, self._in_flight.__contains__),
            _leading(request.keys, lambda key: self._served.get(key, since) > since),
        )
        # A prompt's last token is always computed.
        blocks = min(blocks, (request.prompt_tokens - 1) // request.block_size)
        cached = blocks * request.block_size
        # Tenants take turns, so another's queue delays a request by no more than its own tenant's.
        own = self._queued_tokens[request.tenant]
        turn = own + request.prompt_tokens - cached
        ahead = sum(min(tokens, turn) for tokens in self._queued_tokens.values())
        requests, queued = self._elsewhere
        return Candidate(self._replica, cached, ahead + queued, self.requests + requests)

    def hear(self, requests: int, queued_tokens: int) -> None:
        """Take the replica's own totals. What they exceed ours by came from other gateways."""
        own = self._queued_tokens.total()
        self._elsewhere = max(0, requests - self.requests), max(0, queued_tokens - own)

    def open(self, request: Request, uncached_tokens: int) -> None:
        self._queued[request.id] = uncached_tokens
        self._queued_tokens[request.tenant] += uncached_tokens
        self._in_flight.update(request.keys)

    def prefilled(self, request: Request) -> None:
        self._queued_tokens -= Counter({request.tenant: self._queued[request.id]})
        self._queued[request.id] = 0

    def close(self, request: Request, computed: Sequence[Key], now: float) -> None:
        """`computed` are the keys that the request is known to have left in the cache."""
        self.prefilled(request)
        del self._queued[request.id]
        for key in request.keys:
            self._in_flight[key] -= 1
            if not self._in_flight[key]:
                del self._in_flight[key]
        for key in reversed(computed):
            self._served[key] = now
            self._served.move_to_end(key)
        while len(self._served) > self._total_blocks:
            self._served.popitem(last=False)


def _leading(keys: Sequence[Key], known: Callable[[Key], bool]) -> int:
    return bisect_left(keys, True, key=lambda key: not known(key))
