"""Owns the KV cache of a device. Others may read its block pool, but only this writes to it."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice

from actors.config import SchedulerConfig
from actors.engine.branches import Claim, Group, RecurrentStates, Windows
from actors.engine.plan import CopyBlock, ScheduledRequest, ShiftBlocks
from actors.engine.request import RequestState, State
from actors.engine.reuse import ChunkReuse, Tails
from cache.blocks import BlockEvent, BlockPool, BlockTable
from cache.chains import Chain
from cache.checkpoints import KVCacheSpec
from cache.keys import BlockHash, block_keys
from cache.shares import Share

LEAST_BRANCH_BLOCKS = 2  # after a request's hit, for the place where it branches to be checkpointed


class KVCacheManager:
    """Implements `Resource`. A request starts with the blocks that are already cached."""

    per_tenant = optional = False

    def __init__(
        self,
        spec: KVCacheSpec,
        config: SchedulerConfig,
        clock: Callable[[], float] = time.monotonic,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self.pool, self.clock = BlockPool(config.kv_blocks, wall_clock), clock
        self.spec, self._size, self._briefed = spec, config.block_size, False
        kinds = (Windows, spec.window), (RecurrentStates, spec.state)
        self._groups: list[Group] = [
            kind(self.pool, branch, self._size) for kind, branch in kinds if branch.blocks
        ]
        self._reuse, self._tails = ChunkReuse(self.pool, self._size), Tails(self.pool, self._size)

    def resumable(
        self, request: RequestState, blocks: int, has: Callable[[BlockHash], bool]
    ) -> int:
        """The longest hit that is valid in every group, if its chain has this many blocks."""
        if self._groups:
            blocks = self.spec.resumable(request.keys[:blocks], has)
        return blocks if blocks * self._size >= request.encoder_tokens else 0

    def allocate_slots(self, request: RequestState) -> bool:
        fresh, (hit, claims) = not request.blocks, self._claims(request)
        found = [self.pool.match(claim.keys) for claim in claims]
        if not self._grow(request, claims, found):
            return False
        if fresh:
            self.pool.came_back(() if request.started else (n for each in found for n in each))
            request.start_from(hit * self._size)
            request.published = len(found[0])
            request.missing = [
                pair
                for (table, _, keys), have in zip(claims, found, strict=True)
                for pair in zip(keys[len(have) :], table[len(have) :], strict=False)
            ]
            if self._groups:
                self._place_checkpoints(request, hit)
        return True

    def chunk_stop(self, request: RequestState, start: int, stop: int, running: int) -> int:
        """Where a chunk that could reach `stop` should end. It then holds the blocks for that."""
        if self._groups:
            pool, per_block = self.pool, self.spec.window_groups
            room = pool.total - pool.held - (running - 1) * (1 + per_block)
            if pool.accounts.tenants() - {request.tenant}:
                wanted = per_block * self._blocks_for(stop - start)
                room = min(room, pool.free + pool.accounts.spare(request.tenant, wanted, 0))
            stop = min(group.cut(request, start, stop, max(0, room)) for group in self._groups)
        for first, last in request.unsplit:
            if first < stop < last:
                stop = first if first > start else last
        if claims := self._lacking(request, start, stop):
            self._grow(request, claims, [()] * len(claims))
        return stop

    def draft_stop(self, request: RequestState, start: int, stop: int, running: int) -> int:
        """As `chunk_stop`. A draft takes only blocks that no request or share is about to need."""
        pool, tenant, size = self.pool, request.tenant, self._blocks_for(stop)
        each, accounts = 1 + self.spec.window_groups, pool.accounts
        if (wanted := each * (size - len(request.blocks))) > 0 and (
            wanted <= pool.total - pool.held - each * (running - 1)
            and wanted <= pool.free + accounts.spare(tenant, wanted, 0)
            and not 0 < accounts.cap(tenant) < accounts.held[tenant] + wanted
        ):
            pool.grow(tenant, request.blocks, size)
        return self.chunk_stop(request, start, min(stop, len(request.blocks) * self._size), running)

    def schedule(self, request: RequestState, chunk: ScheduledRequest) -> ScheduledRequest:
        for group in self._groups:
            chunk = group.schedule(request, chunk)
        return chunk

    def rewind(self, request: RequestState) -> bool:
        """Go back from a spoiled state to that at the start of its block, if it still has that.

        Unlike a restart, this loses little even if its tenant keeps no checkpoints.
        """
        start = request.computed - request.computed % self._size
        if request.spare.position != start:
            return False
        request.state, request.spare = request.spare, State(blocks=request.state.blocks)
        request.computed, request.synced, request.spoiled = start, None, False
        return True

    def skip(self, request: RequestState) -> list[CopyBlock | ShiftBlocks]:
        """Count as computed what can be copied from cached blocks, and return those copies."""
        ways = () if self._groups else (self._reuse, self._tails)
        return [op for way in ways if (op := way.skip(request))]

    def cache_blocks(
        self, request: RequestState, priority: Callable[[BlockHash], float] = lambda key: 0
    ) -> None:
        """Publish the blocks that its computed tokens have newly filled."""
        for index in range(request.published, request.computed // self._size * request.publishes):
            key, own = self._keys(request)[index], request.blocks[index]
            self.pool.publish(request.tenant, request.blocks, index, key, priority(key))
            request.published += 1
            if request.blocks[index] != own and request.synced:  # It has its published twin now.
                request.synced = min(request.synced, index)
            if request.cache_reuse:
                self._reuse.index(request, index)
        for group in self._groups:
            group.cache(request)
        start = request.computed + request.in_flight
        if self.spec.window_groups and start < len(request.tokens):
            # A prefill keeps its window's room, or two could preempt each other and neither end.
            claims = self._lacking(request, start)
            self._grow(request, claims, [()] * len(claims))

    def cache_loaded(
        self,
        request: RequestState,
        blocks: int,
        priority: Callable[[BlockHash], float],
        came_back: bool,
    ) -> None:
        """That many more of its blocks were filled from another tier or replica."""
        first = request.computed // self._size
        request.start_from((first + blocks) * self._size)
        self.cache_blocks(request, priority)
        self.pool.came_back(request.blocks[first : first + blocks] if came_back else ())

    def free(self, request: RequestState) -> None:
        if request.finish_reason:
            self._tails.remember(request)
        for group in self._groups:
            group.free(request)
        self.pool.release(request.tenant, request.blocks, request.keep_seconds)
        request.missing = ()
        request.computed, request.cached_before = 0, request.cached_tokens

    def insert(
        self, chain: Chain, start: int, stop: int, write: Callable[[list[int], int], bool]
    ) -> int:
        """Cache what fits of another holder's blocks `start` to `stop`. Returns how many it has.

        `write` is given the places for them, and the index of the first. It says if it could.
        """
        pool, tenant, table = self.pool, chain.tenant, BlockTable()
        if not self.keeps_blocks_of(tenant, chain.generation):
            return 0
        pool.accounts.meet(tenant, self.clock())
        matched = pool.match(chain.keys)
        revived = pool.cost(table, len(matched), matched)
        room = pool.free + pool.accounts.spare(tenant, stop - len(matched), revived)
        if chain.priority is not None and chain.priority <= pool.coldest():
            room = min(room, pool.free)
        stop = min(stop, len(chain.keys), len(matched) + room)
        if not start <= len(matched) < stop:
            return len(matched)
        pool.grow(tenant, table, stop, matched)
        written = write(table[len(matched) :], len(matched))
        for index in range(len(matched), stop) if written else ():
            pool.publish(tenant, table, index, chain.keys[index])
        pool.release(tenant, table, priority=chain.priority)
        return len(pool.match(chain.keys))

    def take_events(self) -> list[BlockEvent]:
        return self.pool.take_events()

    def touch(self, tenant: str) -> None:
        if tenant in self.pool.shares:
            self.pool.accounts.touch(tenant, self.clock())

    def keeps_blocks_of(self, tenant: str, generation: str) -> bool:
        if not self._briefed:  # A new replica warms up before it hears of its tenants.
            self.pool.shares.setdefault(tenant, Share(generation=generation))
        return tenant in self.pool.shares and self.pool.shares[tenant].generation == generation

    def set_shares(self, shares: Mapping[str, Share]) -> None:
        """A tenant that has left, or has a new generation, is purged."""
        pool, self._briefed = self.pool, True
        for tenant, old in pool.shares.items():
            if tenant not in shares or shares[tenant].generation != old.generation:
                pool.purge(tenant)
        pool.shares.update(shares)  # Never emptied on the way, since other threads read it.
        for tenant in pool.shares.keys() - shares.keys():
            del pool.shares[tenant]
            pool.accounts.forget(tenant)
        for tenant in shares:
            pool.trim(tenant)

    def size(self, request: RequestState) -> int:
        return self.spec.blocks_to_run(self._chain_size(request))

    def most_held(self, request: RequestState) -> int:
        """At its longest. The tokens of an unsplit run are all in its windows at once."""
        run = max(
            (self._blocks_for(last - first) + 1 for first, last in request.unsplit), default=0
        )
        chain = self._blocks_for(request.longest - 1)
        return self.spec.blocks_to_run(chain) + self.spec.window_groups * run

    def has_room(self, request: RequestState) -> bool:
        """Whether it holds the blocks for all that it could compute next."""
        room, start = len(request.blocks) * self._size, request.computed + request.in_flight
        return len(request.tokens) <= room > start and not (
            self._groups and self._lacking(request, start)
        )

    def cost(self, request: RequestState) -> int:
        """How many more blocks would be held after `allocate_slots`."""
        claims, pool = self._claims(request)[1], self.pool
        return sum(pool.cost(table, size, pool.match(keys)) for table, size, keys in claims)

    def crowded(self, request: RequestState) -> bool:
        """Whether `allocate_slots` would evict blocks that are within their tenant's share."""
        pool, claims = self.pool, self._claims(request)[1]
        new = sum(size - len(table) - len(pool.match(keys)) for table, size, keys in claims)
        if new <= pool.free or pool.accounts.tenants() <= {request.tenant}:
            return False
        return new > pool.free + pool.accounts.spare(request.tenant, new, self.cost(request) - new)

    def hit(self, request: RequestState) -> int:
        """For a request that holds no blocks, those after which it could start on the device."""
        return (
            0 if request.blocks else self.resumable(request, self._matched(request), self.pool.has)
        )

    def uncached(self, request: RequestState) -> int:
        """The tokens that the request has yet to compute, if it started now."""
        return len(request.tokens) - request.computed - self.hit(request) * self._size

    def coming(self, request: RequestState) -> list[BlockHash]:
        """The keys of the next block and the checkpoints that a running request will publish."""
        index = request.computed // self._size
        ahead = [point for point in request.checkpoints if point > index or request.missing]
        return self._next_keys(request, index, ahead)

    def awaited(self, request: RequestState) -> list[BlockHash]:
        """Those of the `coming` keys that would let a waiting request start further on."""
        matched = self._matched(request)
        hit = self.resumable(request, matched, self.pool.has)
        return self._next_keys(request, matched, [matched] * (matched > hit))

    def follow(self, request: RequestState, others: Iterable[RequestState]) -> None:
        """Have the prefill that a new request follows furthest checkpoint where they part."""
        ours = self.reusable_keys(request)

        def shared(other: RequestState) -> int:
            both = range(min(len(ours), len(other.keys)))
            return bisect_left(both, True, key=lambda index: ours[index] != other.keys[index])

        prefills = (other for other in others if other is not request and not other.decoding)
        leader = max(prefills, key=shared, default=None)
        if leader and (blocks := shared(leader)) >= self.hit(request) + LEAST_BRANCH_BLOCKS:
            leader.checkpoints.add(blocks)
            request.checkpoints.add(blocks)  # in case it goes first

    def reusable_keys(self, request: RequestState) -> list[BlockHash]:
        return self._keys(request)[: self._reusable(request)]

    def _claims(self, request: RequestState) -> tuple[int, list[Claim]]:
        """The blocks after which it would start, if it holds none, and all that it lacks."""
        size = max(len(request.blocks), self._chain_size(request))
        if request.blocks:
            start = request.computed + request.in_flight
            return 0, [Claim(request.blocks, size), *self._lacking(request, start)]
        hit = max(self.hit(request), request.fetchable)
        claims = [Claim(request.blocks, size, request.keys[:hit])]
        claims += [claim for group in self._groups for claim in group.resume(request, hit)]
        start, window = hit * self._size, (self.spec.window_blocks + 1) * self._size
        return hit, claims + self._lacking(request, start, min(window, len(request.tokens)))

    def _lacking(self, request: RequestState, start: int, stop: int = 0) -> list[Claim]:
        """Beside its chain, for a chunk that reaches `stop`, and at least as far as it must."""
        stop = max(stop, next((b for a, b in request.unsplit if a <= start < b), start + 1))
        return [claim for group in self._groups for claim in group.claims(request, start, stop)]

    def _grow(
        self, request: RequestState, claims: Sequence[Claim], found: Sequence[Sequence[int]]
    ) -> bool:
        """Meet all the claims, each starting with the blocks found for it, or change nothing."""
        pool, pairs = self.pool, list(zip(claims, found, strict=True))
        if sum(pool.cost(c.table, c.size, have) for c, have in pairs) > pool.total - pool.held:
            return False
        for claim, have in pairs:  # first, lest one claim evict what another has found
            pool.grow(request.tenant, claim.table, len(claim.table) + len(have), have)
        for claim in claims:
            pool.grow(request.tenant, claim.table, claim.size)
        return True

    def _place_checkpoints(self, request: RequestState, hit: int) -> None:
        request.checkpoints |= {hit, self.spec.prompt_blocks(len(request.prompt), self._size)}
        branch = min(max(self._matched(request), request.seen_blocks), self._reusable(request))
        if branch >= hit + LEAST_BRANCH_BLOCKS or not hit:
            request.checkpoints.add(branch)
        request.checkpoints.discard(0)

    def _next_keys(self, request: RequestState, index: int, points: list[int]) -> list[BlockHash]:
        keys = self._keys(request)
        marks = [b.last(keys[n - 1]) for b in self.spec.branches[-1:] for n in points if n]
        return keys[index : min(index + 1, self._reusable(request))] + marks

    def _matched(self, request: RequestState) -> int:
        return len(self.pool.match(islice(self._keys(request), self._reusable(request))))

    def _chain_size(self, request: RequestState) -> int:
        """With a place for the token that a step in flight samples, unless that is its last."""
        following = min(request.computed + request.in_flight + 1, request.longest - 1)
        return self._blocks_for(max(len(request.tokens), following))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def _reusable(self, request: RequestState) -> int:
        return request.reusable // self._size  # so nothing is computed into a shared block

    def _keys(self, request: RequestState) -> list[BlockHash]:
        keys, hashed = request.keys, len(request.keys) * self._size
        if len(request.tokens) - hashed >= self._size:
            parent = keys[-1] if keys else request.root
            keys += block_keys(parent, request.tokens[hashed:], self._size, request.images, hashed)
        return keys
