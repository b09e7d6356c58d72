"""A request's blocks beside its chain: the KV in its windows, and its recurrent state.

These are parts of the `KVCacheManager`. `cache.checkpoints` says how such blocks are cached.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from actors.engine.plan import ScheduledRequest
from actors.engine.request import RequestState, State
from cache.blocks import SPARE, BlockPool, BlockTable
from cache.checkpoints import LEAST_ANSWER_TOKENS, Branch
from cache.keys import BlockHash

# Windows are also kept for so long before a checkpoint: a document's next question starts there.
WINDOW_SLACK_TOKENS = 256


class Claim(NamedTuple):
    """A table that must grow to `size`. It starts with whichever of `keys` are cached."""

    table: BlockTable
    size: int
    keys: Sequence[BlockHash] = ()


class Group(Protocol):
    def resume(self, request: RequestState, blocks: int) -> list[Claim]:
        """What a request that holds nothing needs, to go on after so many blocks."""

    def claims(self, request: RequestState, start: int, stop: int) -> list[Claim]:
        """What it lacks to compute these positions."""

    def cut(self, request: RequestState, start: int, stop: int, room: int) -> int:
        """Where a chunk should end at the latest, if it may take `room` more blocks."""

    def schedule(self, request: RequestState, chunk: ScheduledRequest) -> ScheduledRequest:
        """Tell the runner of the blocks that the chunk uses."""

    def cache(self, request: RequestState) -> None:
        """It has computed, or loaded, more blocks. Its chain is published if it `publishes`."""

    def free(self, request: RequestState) -> None: ...


class Windows:
    """Implements `Group`. What a window has passed stays cached, but is the first to be evicted."""

    def __init__(self, pool: BlockPool, branch: Branch, block_size: int) -> None:
        self._pool, self._branch, self._size = pool, branch, block_size
        self._kept = branch.reach + WINDOW_SLACK_TOKENS // block_size

    def resume(self, request: RequestState, blocks: int) -> list[Claim]:
        branch, needed = self._branch, self._branch.needed(blocks)
        request.windows.clear()
        request.windows_published = needed.start
        return [
            Claim(request.windows[n], branch.blocks, branch.keys(request.keys[n])) for n in needed
        ]

    def claims(self, request: RequestState, start: int, stop: int) -> list[Claim]:
        tables = map(
            request.windows.__getitem__, range(start // self._size, -(-stop // self._size))
        )
        return [Claim(table, self._branch.blocks) for table in tables if not table]

    def cut(self, request: RequestState, start: int, stop: int, room: int) -> int:
        held = max(index for index, table in request.windows.items() if table) + 1
        return min(stop, (held + room // self._branch.blocks) * self._size)

    def schedule(self, request: RequestState, chunk: ScheduledRequest) -> ScheduledRequest:
        stop, tables = -(-chunk.stop // self._size), request.windows
        first = request.windows_synced if chunk.kept_blocks else min(tables)
        request.windows_synced = stop
        changes = {index: tuple(tables[index]) for index in range(first, stop) if index in tables}
        return (
            chunk._replace(window_blocks={**chunk.window_blocks, **changes}) if changes else chunk
        )

    def cache(self, request: RequestState) -> None:
        pool, tenant, blocks = self._pool, request.tenant, request.computed // self._size
        for index in range(request.windows_published, blocks * request.publishes):
            table, keys = request.windows[index], self._branch.keys(request.keys[index])
            if pool.publish_branch(tenant, table, keys, request.blocks[index], SPARE):
                request.windows_synced = min(request.windows_synced, index)
        request.windows_published = blocks
        for index in [index for index in request.windows if index < blocks - self._branch.reach]:
            wanted = any(0 < point - index <= self._kept for point in request.checkpoints)
            table = request.windows.pop(index)
            pool.release(tenant, table, request.keep_seconds, None if wanted else SPARE)

    def free(self, request: RequestState) -> None:
        while request.windows:
            self._pool.release(request.tenant, request.windows.popitem()[1], request.keep_seconds)


class RecurrentStates:
    """Implements `Group`.

    A request has two states. A chunk that starts a block reads one and writes the other, and any
    other chunk works in place. So the state at the last block's end is always at hand, to be
    published as it is: nothing is copied to make a checkpoint, or to resume from one.
    """

    def __init__(self, pool: BlockPool, branch: Branch, block_size: int) -> None:
        self._pool, self._branch, self._size = pool, branch, block_size

    def resume(self, request: RequestState, blocks: int) -> list[Claim]:
        request.state, request.spare = State(blocks * self._size, shared=True), State()
        keys = self._branch.keys(request.keys[blocks - 1]) if blocks else ()
        request.checkpointed = blocks
        return [Claim(request.state.blocks, len(keys), keys)]

    def claims(self, request: RequestState, start: int, stop: int) -> list[Claim]:
        if start % self._size:
            return []
        if request.spare.shared:  # The step that read it has been launched.
            self._release(request, request.spare)
            request.spare = State()
        return [] if request.spare.blocks else [Claim(request.spare.blocks, self._branch.blocks)]

    def cut(self, request: RequestState, start: int, stop: int, room: int) -> int:
        ends = [point * self._size for point in request.checkpoints]
        if stop < len(request.tokens):  # so that a preempted prefill has a state to go on from
            ends.append(stop - stop % self._size)
        return min([stop, *(end for end in ends if end > start)])

    def schedule(self, request: RequestState, chunk: ScheduledRequest) -> ScheduledRequest:
        source = request.state
        if swaps := chunk.start % self._size == 0:
            request.state, request.spare = request.spare, request.state
        if swaps or not request.state.in_place or not chunk.kept_blocks:
            chunk = chunk._replace(state_blocks=(tuple(source.blocks), tuple(request.state.blocks)))
        request.state.position, request.state.in_place = chunk.stop, not swaps
        return chunk

    def cache(self, request: RequestState) -> None:
        for state in request.state, request.spare:
            if state.position == request.computed and (
                state.shared or state.position / self._size in request.checkpoints
            ):
                self._publish(request, state)

    def free(self, request: RequestState) -> None:
        least = request.checkpointed * self._size
        least += LEAST_ANSWER_TOKENS if request.finish_reason and least else 1
        for state in request.state, request.spare:  # the later first
            if least <= state.position <= request.computed and self._publish(request, state):
                break
        self._release(request, request.state)
        self._release(request, request.spare)
        request.state, request.spare = State(), State()

    def _publish(self, request: RequestState, state: State) -> bool:
        blocks, rest = divmod(state.position, self._size)
        if rest or not (request.publishes and 0 < blocks <= request.published):
            return False
        keys, stem = self._branch.keys(request.keys[blocks - 1]), request.blocks[blocks - 1]
        self._pool.publish_branch(request.tenant, state.blocks, keys, stem)
        state.shared, request.checkpointed = True, blocks
        return True

    def _release(self, request: RequestState, state: State) -> None:
        self._pool.release(request.tenant, state.blocks, request.keep_seconds)
