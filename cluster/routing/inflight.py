"""What this gateway itself has sent to a replica, counted at once, as load and as warmth.

The directory hears of a block only after it is computed, so without this a burst of requests on
one document would scatter. It is also all there is to route by while Redis is away.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from actors.replica.standing import Standing
from cache.checkpoints import KVCacheSpec
from cache.keys import BlockHash
from cache.latest import Latest
from cache.shares import count_down
from cache.tiers import Match
from cluster.routing.anchors import SPACING
from cluster.routing.protocols import Candidate, Request

DIRECTORY_LAG_SECONDS = 1.0
LEAST_PASSABLE_TOKENS = 512  # A prompt is passed only between steps, and so not a short one.
NOISE = 1.3  # Replicas whose measured speeds are within this factor of the average count as equal.


@dataclass(slots=True)
class _Long:
    """A prompt that takes several steps."""

    tenant: str
    tokens: int
    work: float  # that is left


class InflightTracker:
    def __init__(
        self,
        replica: str,
        total_blocks: int,
        adapter_slots: int = 0,
        spec: KVCacheSpec | None = None,
    ) -> None:
        self._replica, self._spec = replica, spec if spec and spec.branches else None
        self._checkpoints = Latest[BlockHash, None](total_blocks)  # by the block that each follows
        self._queued: dict[str, int] = {}  # per request in flight, its tokens still to prefill
        self._queued_tokens: Counter[str] = Counter()  # by tenant
        self._long: dict[str, _Long] = {}
        self._advanced_at = 0.0
        self.standing, self._room = Standing(), dict[str, int]()
        self.elsewhere = 0, 0  # the other gateways' `load`
        self.adapters: dict[str, float] = {}  # the last few sent there, by any gateway, and when
        self._adapter_slots = adapter_slots
        self._anchors = Latest[int, None](total_blocks)
        self._in_flight: Counter[BlockHash] = Counter()
        self._prefilling: Counter[BlockHash] = Counter()  # of those, kept only with a `spec`
        self._served = Latest[BlockHash, float](total_blocks)  # and when; evicted like the pool

    @property
    def requests(self) -> int:
        return len(self._queued) + self.elsewhere[0]

    @property
    def load(self) -> tuple[int, int]:
        """This gateway's requests there, and their queued tokens."""
        return len(self._queued), self._queued_tokens.total()

    def hear(self, standing: Standing) -> None:
        self.standing, self._room = standing, dict(standing.room)

    def candidate(
        self, request: Request, listed: Match | None, now: float, usual: float = 0
    ) -> Candidate:
        """`listed` is the directory's answer, if it gave one. `usual` is from `usual_prefill`."""
        since = float("-inf") if listed is None else now - DIRECTORY_LAG_SECONDS
        blocks, in_memory, on_device, seen = listed or Match(0, 0, 0)
        served = _leading(request.keys, lambda key: self._served.get(key, since) > since, blocks)
        size = request.block_size
        most = (request.prompt_tokens - 1) // size  # A prompt's last token is always computed.
        most = 0 if request.recomputes else most
        coming = _leading(request.keys, self._in_flight.__contains__, served)
        seen = max(seen, coming)
        if self._spec:  # A prefill that is under way makes a checkpoint for whoever follows it.
            ends = reversed(range(blocks, min(served, most)))
            served = next((n + 1 for n in ends if request.keys[n] in self._checkpoints), blocks)
            coming = _leading(request.keys, self._prefilling.__contains__, served)
        held, cached = min(served, most) * size, min(coming, most) * size
        new, ahead, passable = request.prompt_tokens - cached, 0, 0
        queued_extra = passable_extra = 0.0
        if self._queued_tokens:
            # Tenants take turns, so another's queue delays it by no more than its own tenant's.
            turn = self._queued_tokens[request.tenant] + new
            ahead = sum(min(tokens, turn) for tokens in self._queued_tokens.values())
            self._advance(now)
            own, work = (max(each, LEAST_PASSABLE_TOKENS) for each in (new, request.work(cached)))
            for each in self._long.values():
                if each.tenant == request.tenant:
                    passable += (beyond := max(0, each.tokens - int(own)))
                    queued_extra += each.work - each.tokens
                    passable_extra += max(0, each.work - work) - beyond
        prefill, host, disk, *_ = self.standing
        slowness = prefill / usual if prefill and usual else 1.0
        familiar = SPACING * sum(map(self._anchors.__contains__, request.anchors))
        return Candidate(
            self._replica,
            cached,
            queued_tokens=ahead + self.elsewhere[1],
            requests=self.requests,
            coming_tokens=cached - held,
            host_tokens=(in_memory - on_device) * size,
            disk_tokens=(blocks - in_memory) * size,
            has_adapter=request.adapter in self.adapters,
            movable_tokens=max(0, min(familiar, request.prompt_tokens) - cached),
            passable_tokens=passable,
            seen_tokens=seen * size if self._spec else 0,
            evicted_tokens=max(0, new - size * self._room.get(request.tenant, new)),
            slowness=1.0 if 1 / NOISE < slowness < NOISE else slowness,
            host_cost=min(1, host / prefill) if host and prefill else None,
            disk_cost=min(1, disk / prefill) if disk and prefill else None,
            queued_extra=queued_extra,
            passable_extra=passable_extra,
        )

    def shared_blocks(self, keys: Sequence[BlockHash], requests: int) -> int:
        """How many of the keys, from the start, at least so many requests in flight have."""
        return _leading(keys, lambda key: self._in_flight[key] >= requests, 0)

    def open(self, request: Request, uncached_tokens: int, now: float = 0) -> None:
        self._advance(now)
        if room := self._room.get(request.tenant):
            self._room[request.tenant] = max(0, room - uncached_tokens // request.block_size)
        self._queued[request.id] = uncached_tokens
        self._queued_tokens[request.tenant] += uncached_tokens
        if uncached_tokens > LEAST_PASSABLE_TOKENS:
            work = request.work(request.prompt_tokens - uncached_tokens)
            self._long[request.id] = _Long(request.tenant, uncached_tokens, work)
        self._in_flight.update(request.keys)
        if self._spec and uncached_tokens:
            self._prefilling.update(request.keys)

    def note_adapters(self, sent: Mapping[str, float]) -> None:
        """The replica keeps the most recently used, so the times of sending tell which it has."""
        merged = {a: max(at, self.adapters.get(a, at)) for a, at in sent.items()}
        recent = sorted((self.adapters | merged).items(), key=lambda each: -each[1])
        self.adapters = dict(recent[: self._adapter_slots])

    def prefilled(self, request: Request, now: float = 0) -> None:
        self._advance(now)
        for key in request.keys if self._spec and self._queued[request.id] else ():
            count_down(self._prefilling, key)
        self._queued_tokens -= Counter({request.tenant: self._queued[request.id]})
        self._queued[request.id] = 0
        self._long.pop(request.id, None)

    def close(self, request: Request, computed: Sequence[BlockHash], now: float) -> None:
        """`computed` are the keys that the request is known to have left in the cache."""
        self.prefilled(request, now)
        del self._queued[request.id]
        for key in request.keys:
            count_down(self._in_flight, key)
        points = [len(computed)]
        if self._spec and computed:
            points = self._spec.left_by(request.prompt_tokens, len(computed), request.block_size)
        for blocks in points:
            self.remember(computed[:blocks], now)
        for anchor in request.anchors if computed else ():
            self._anchors.put(anchor, None)

    def remember(self, keys: Sequence[BlockHash], now: float) -> None:
        """The replica can resume after these."""
        if self._spec and keys:
            self._checkpoints.put(keys[-1], None)
        for key in reversed(keys):
            self._served.put(key, now)

    def _advance(self, now: float) -> None:
        """Take the time that has passed off the shortest prompt, as the replica does that first.

        Only a first token clears it, so a replica that has stalled never looks idle for long.
        """
        seconds, self._advanced_at = now - self._advanced_at, max(now, self._advanced_at)
        if self._long and self.standing.prefill and seconds > 0:
            first = min(self._long.values(), key=lambda each: each.work)
            first.work = max(0.0, first.work - seconds / self.standing.prefill)


def usual_prefill(trackers: Iterable[InflightTracker]) -> float:
    """The mean of their measured seconds for a token, or 0."""
    measured = [each.standing.prefill for each in trackers if each.standing.prefill]
    return sum(measured) / max(1, len(measured))


def _leading(keys: Sequence[BlockHash], known: Callable[[BlockHash], bool], least: int) -> int:
    """How many are known from the start, if that is more than `least`. It seldom is."""
    if least >= len(keys) or not known(keys[least]):
        return least
    return bisect_left(keys, True, least, key=lambda key: not known(key))
