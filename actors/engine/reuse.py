"""Two ways to copy cached KV where a request can't share its blocks."""

import secrets

from actors.engine.plan import CopyBlock, ShiftBlocks
from actors.engine.request import RequestState, Run
from cache.blocks import BlockPool
from cache.keys import KEY_BYTES, BlockHash, block_keys, key_of
from cache.latest import Latest

REMEMBERED = 16_384  # prompts


class ChunkReuse:
    """Runs of a prompt that are cached at other positions, after other text.

    Their KV is copied and its keys are turned to the new positions. That only approximates
    computing them, so from there on a request's blocks get keys that no prompt hashes to.
    """

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self._pool, self._size = pool, block_size
        self._by_content = Latest[BlockHash, BlockHash](2 * pool.total)  # the last of equal blocks

    def index(self, request: RequestState, block: int) -> None:
        tokens = request.tokens[block * self._size : (block + 1) * self._size]
        self._by_content.put(key_of(request.root, tokens), request.keys[block])

    def _find(self, request: RequestState, position: int) -> list[Run]:
        """The next run from `position` on, if any.

        It looks no further than the request must then compute, so a step's budget bounds this too.
        """
        size, root, prompt = self._size, request.root, request.prompt
        while position + size < len(prompt):  # A token is computed after each run.
            key, keys = self._by_content.get(key_of(root, prompt[position : position + size])), []
            while key and self._pool.match([key]):
                keys.append(key)
                following = position + len(keys) * size
                block = prompt[following : min(following + size, len(prompt) - 1)]
                key = next(iter(block_keys(key, block, size)), None)
            if len(keys) * size >= request.cache_reuse:
                return [Run(position, keys)]
            # Past a run that is too short, or repetitive text would be hashed again and again.
            position += 1 + max(0, len(keys) - 1) * size
        return []

    def skip(self, request: RequestState) -> ShiftBlocks | None:
        """If the request has reached a run that is still cached, count it as computed."""
        if request.runs is None:
            wanted = request.cache_reuse and request.publishes
            request.runs = self._find(request, request.computed) if wanted else []
        if not request.runs or request.runs[0].position != request.computed:
            return None
        blocks = self._pool.match(request.runs[0].keys)
        length = len(blocks) * self._size
        request.runs = self._find(request, request.computed + length + 1)
        if length < request.cache_reuse:
            return None
        # The chain forks here, to where no prompt's keys can follow.
        kept = request.keys[: request.computed // self._size]
        rest = request.tokens[len(kept) * self._size :]
        request.keys = kept + block_keys(secrets.token_bytes(KEY_BYTES), rest, self._size)
        request.computed += length
        request.cached_tokens += length
        source = self._pool.entry(blocks[0]).depth * self._size
        return ShiftBlocks(request.id, blocks, source, request.computed - length)


class Tails:
    """Spares a repeated prompt its last block, if the prompt or its output had filled that."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self._pool, self._size = pool, block_size
        self._blocks = Latest[BlockHash, BlockHash](REMEMBERED)

    def remember(self, request: RequestState) -> None:
        if (index := self._index(request)) and index < len(request.keys):
            self._blocks.put(self._tail(request, index), request.keys[index])

    def skip(self, request: RequestState) -> CopyBlock | None:
        """If a cached block has all that is left but the last token, count that as computed."""
        index, last = self._index(request), len(request.prompt) - 1
        if not 0 < index * self._size == request.computed < last == request.reusable:
            return None
        if request.cached_tokens != request.computed:
            return None  # Cached tokens are counted from the prompt's start, without a gap.
        for block in self._pool.match([self._blocks.get(self._tail(request, index), b"")]):
            request.start_from(last)
            return CopyBlock(request.id, block, request.blocks[index])
        return None

    def _index(self, request: RequestState) -> int:
        return (len(request.prompt) - 1) // self._size

    def _tail(self, request: RequestState, index: int) -> BlockHash:
        start = index * self._size
        return key_of(request.keys[index - 1], request.prompt[start:-1], request.images, start)
