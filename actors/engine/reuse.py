"""Chunk reuse: runs of a prompt that are cached at other positions, after other text.

Their KV is copied and its keys are turned to the new positions. That only approximates computing
them, so from the first such run on, a request's blocks get keys that no prompt hashes to.
"""

import secrets
from collections import OrderedDict

from actors.engine.plan import Shift
from actors.engine.request import RequestState, Run
from cache.blocks import BlockPool
from cache.keys import KEY_BYTES, BlockHash, block_keys, key_of


class ChunkReuse:
    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self._pool, self._size = pool, block_size
        self._by_content: OrderedDict[BlockHash, BlockHash] = (
            OrderedDict()
        )  # the latest of equal blocks

    def index(self, request: RequestState, start: int, stop: int) -> None:
        """Remember the blocks that were published for `tokens[start:stop]`."""
        size = self._size
        for index in range(start // size, stop // size):
            content = key_of(request.order.root, request.tokens[index * size : (index + 1) * size])
            self._by_content[content] = request.keys[index]
            self._by_content.move_to_end(content)
        while len(self._by_content) > 2 * self._pool.total:
            self._by_content.popitem(last=False)

    def _find(self, request: RequestState) -> list[Run]:
        """The runs in what is left of the prompt. A token is computed after each."""
        size, root, prompt = self._size, request.order.root, request.order.prompt[:-1]
        position, runs = request.computed, []
        while position + size <= len(prompt):
            key, keys = self._by_content.get(key_of(root, prompt[position : position + size])), []
            while key and self._pool.match([key]):
                keys.append(key)
                following = position + len(keys) * size
                key = next(iter(block_keys(key, prompt[following : following + size], size)), None)
            if len(keys) * size >= request.order.cache_reuse:
                runs.append(Run(position, keys))
                position += len(keys) * size
            position += 1
        return runs

    def skip(self, request: RequestState) -> Shift | None:
        """If the request has reached a run that is still cached, count it as computed."""
        if request.runs is None:
            request.runs = (
                self._find(request) if request.order.cache_reuse and request.publishes else []
            )
        if not request.runs or request.runs[0].position != request.computed:
            return None
        blocks = self._pool.match(request.runs.pop(0).keys)
        if (length := len(blocks) * self._size) < request.order.cache_reuse:
            return None
        # The chain forks here, to where no prompt's keys can follow.
        kept = request.keys[: request.computed // self._size]
        rest = request.tokens[len(kept) * self._size :]
        request.keys = kept + block_keys(secrets.token_bytes(KEY_BYTES), rest, self._size)
        request.computed += length
        request.cached_tokens += length
        return Shift(blocks, self._pool.entry(blocks[0]).depth * self._size)
