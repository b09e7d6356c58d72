"""Calls to a chosen replica. A pin is a wish: Serve sends the call elsewhere if it must."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import RayServeException

from actors.protocol import POOL_APP_PREFIX, ReplicaLostError
from actors.replica.pin_router import ROUTERS

DEPLOYMENT = "Replica"


class PinnedCalls:
    def __init__(self, pool: str) -> None:
        self._app = POOL_APP_PREFIX + pool
        # The pool may not exist yet. `options` makes the handle start following its replicas.
        handle = serve.get_deployment_handle(DEPLOYMENT, self._app, _check_exists=False)
        self._handle = handle.options()

    def live(self) -> set[str]:
        """The replicas that Serve would route to now. Redis leases start and end too loosely."""
        router = ROUTERS.get(self._app)
        return {replica.unique_id for replica in router.curr_replicas} if router else set()

    async def call(self, replica: str, method: str, *args: object, timeout: float) -> Any:
        # By reference, since a result may pass gRPC's limit of 4 MB.
        with self._sent(replica, method, args, _by_reference=True) as response:
            async with asyncio.timeout(timeout):
                return await response

    async def stream(
        self, replica: str, method: str, *args: object, silence: Callable[[], float]
    ) -> AsyncGenerator[Any]:
        """The items of a generator method, waiting at most `silence()` seconds for each."""
        with self._sent(replica, method, args, stream=True) as response:
            while True:
                try:
                    async with asyncio.timeout(silence()):
                        item = await anext(response)
                except StopAsyncIteration:
                    return
                yield item

    @contextmanager
    def _sent(
        self, replica: str, method: str, args: tuple[object, ...], **options: Any
    ) -> Iterator[Any]:
        handle = self._handle.options(method_name=method, session_id=replica, **options)
        # Serve tells calls apart by the request id in their context. Several calls made for one
        # request would share it and livelock; an empty context gets an id of its own.
        response: Any = contextvars.Context().run(handle.remote, *args)
        try:
            yield response
        except RayTaskError as error:
            if isinstance(error.cause, RayServeException):  # It has no such method.
                raise ReplicaLostError(f"replica {replica} is of another release") from None
            raise error.cause from None
        except (RayActorError, RayServeException, grpc.RpcError, TimeoutError) as error:
            raise ReplicaLostError(f"replica {replica}: {type(error).__name__}") from error
        finally:
            response.cancel()  # or the replica works on for a caller that has left
