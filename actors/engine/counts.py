"""What a scheduler counts for the metrics, between two readings."""

from collections import Counter

from actors.engine.request import RequestState


class Counts:
    def __init__(self) -> None:
        self.hits = Counter[tuple[str, str]]()  # prompt tokens, by tenant and where they were found
        self.preemptions = Counter[str]()

    def add_hits(self, request: RequestState, block_size: int) -> None:
        """Call it with each new token. Only the request's first on this replica counts."""
        if request.generated == len(request.order.output) + 1:
            tenant, left = request.order.tenant, request.cached_tokens
            for source, blocks in Counter(request.fetched[: left // block_size]).items():
                self.hits[tenant, source] += blocks * block_size
                left -= blocks * block_size
            self.hits[tenant, "device"] += left
