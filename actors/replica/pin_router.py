"""A Serve request router that only obeys. Serve pickles this module by value: keep it tiny."""

from importlib import import_module
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

ROUTERS: dict[str, RequestRouter] = {}  # this process's, by application


class PinRouter(RequestRouter):
    def initialize_state(self, **kwargs: Any) -> None:
        # The pickled copy of this module has globals of its own, which nobody else could read.
        import_module(__name__).ROUTERS[self.app_name] = self

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """The replica named as the session, then any. Raising or waiting here hangs all calls."""
        ranks = [candidate_replicas]
        if pending_request:
            pending_request.routing_context.should_backoff = True
            pin = pending_request.metadata.session_id
            ranks.insert(0, [r for r in candidate_replicas if r.replica_id.unique_id == pin])
        return ranks
