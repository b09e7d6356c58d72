"""A replica's latest sequences. Keys tell in which block a prompt misses, and these where."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actors.protocol import EngineRequest, Fork
from cache.keys import BlockHash
from cache.shares import Share

MOST_SEQUENCES, MOST_TOKENS = 2048, 2**21
SHOWN_TOKENS = 12
_MARK = 1 << 31  # above any token id


def marked(request: EngineRequest) -> list[int]:
    """Its prompt, with each image's first token swapped for a mark made from its digest."""
    tokens = list(request.prompt)
    for image in request.images:
        tokens[image.start] = _MARK | int.from_bytes(image.digest[:4])
    return tokens


def is_mark(token: int) -> bool:
    return token >= _MARK


class Seen(NamedTuple):
    tenant: str
    generation: str
    root: BlockHash
    tokens: NDArray[np.uint32]


class RecentPrompts:
    def __init__(self) -> None:
        self._seen: deque[Seen] = deque()
        self._tokens = 0

    def add(self, request: EngineRequest, output: Sequence[int]) -> None:
        tokens = np.array([*marked(request), *request.output, *output], np.uint32)
        self._seen.append(Seen(request.tenant, request.generation, request.root, tokens))
        self._tokens += len(tokens)
        while len(self._seen) > MOST_SEQUENCES or self._tokens > MOST_TOKENS:
            self._tokens -= len(self._seen.popleft().tokens)

    def keep(self, shares: Mapping[str, Share]) -> None:
        """Forget those of a tenant that was purged or deleted, or that may cache nothing."""
        allowed = {(tenant, share.generation) for tenant, share in shares.items() if share.cap}
        self._seen = deque(seen for seen in self._seen if (seen.tenant, seen.generation) in allowed)
        self._tokens = sum(len(seen.tokens) for seen in self._seen)

    def fork(self, root: BlockHash, prompt: Sequence[int]) -> Fork:
        """Where a `marked` prompt leaves what it follows furthest, the latest of equals."""
        asked, best = np.array(prompt, np.uint32), Fork(0, [])
        for tokens in (seen.tokens for seen in self._seen if seen.root == root):
            length = min(len(tokens), len(asked))
            shared = int(np.append(tokens[:length] != asked[:length], True).argmax())
            if shared >= best.token:
                best = Fork(shared, tokens[shared : shared + SHOWN_TOKENS].tolist())
        return best
