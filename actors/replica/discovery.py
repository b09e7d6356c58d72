"""Which replicas are running, as Serve's controller announces it. Redis may be away."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec import convert
from ray.serve._private.common import DeploymentID
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
from ray.serve.context import _get_global_client

from actors.protocol import POOL_DEPLOYMENT, PROTOCOL_VERSION, Hello
from actors.replica.names import app_of


def watch(app: str, deployment: str, changed: Callable[[dict[str, Any]], None]) -> LongPollClient:
    """`changed` gets each running replica's metadata, by its id. The deployment needn't exist."""

    def announced(targets: Any) -> None:
        changed({r.replica_id.unique_id: r.replica_metadata for r in targets.running_replicas})

    client: Any = _get_global_client()
    topic: Any = LongPollNamespace.DEPLOYMENT_TARGETS, DeploymentID(deployment, app)
    return LongPollClient(client._controller, {topic: announced}, asyncio.get_running_loop(), app)


class PoolWatch:
    """A pool's running replicas that speak our version of the protocol."""

    def __init__(self, pool: str, changed: Callable[[], object] = lambda: None) -> None:
        self.live: dict[str, Hello] = {}
        self._changed = changed
        self.stop = watch(app_of(pool), POOL_DEPLOYMENT, self._update).stop

    def _update(self, replicas: dict[str, Any]) -> None:
        ours = {
            id: m for id, m in replicas.items() if m.get("protocol_version") == PROTOCOL_VERSION
        }
        self.live = {
            id: convert([each[f] for f in Hello._fields], Hello) for id, each in ours.items()
        }
        self._changed()
