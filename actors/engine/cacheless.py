"""Scheduling for an encoder, which has no KV to keep."""

from actors.config import ModelInfo
from actors.engine.kv_cache_manager import KVCacheManager
from actors.engine.plan import CopyBlock, ShiftBlocks
from actors.engine.request import RequestState
from cache.keys import BlockHash


class NoKVCache(KVCacheManager):
    """A request holds no block, finds none and leaves none, and is computed in one step."""

    def keeps_blocks_of(self, tenant: str, generation: str) -> bool:
        return False

    def allocate_slots(self, request: RequestState) -> bool:
        request.start_from(0)
        return True

    def chunk_stop(self, request: RequestState, start: int, stop: int, running: int) -> int:
        return len(request.tokens)

    def skip(self, request: RequestState) -> list[CopyBlock | ShiftBlocks]:
        return []

    def has_room(self, request: RequestState) -> bool:
        return True

    def crowded(self, request: RequestState) -> bool:
        return False

    def awaited(self, request: RequestState) -> list[BlockHash]:
        return []

    def _nothing(self, request: RequestState) -> int:
        return 0

    most_held = cost = hit = _nothing


def cache_manager(model: ModelInfo) -> KVCacheManager:
    kind = NoKVCache if model.pooling and not model.pooling.causal else KVCacheManager
    return kind(model.cache, model.settings)
