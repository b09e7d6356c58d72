"""`EngineClient` over Serve's handle. A pin is a wish, so a call names the replica it is for."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import grpc
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException

from actors.protocol import (
    POOL_APP_PREFIX,
    PROTOCOL_VERSION,
    EngineError,
    EngineOutput,
    EngineRequest,
    ReplicaLostError,
)
from actors.replica.outbox import HEARTBEAT_SECONDS, next_within
from actors.replica.pin_router import ROUTERS
from cache.sealing import BadBlockError

DEPLOYMENT = "Replica"
LATE_SECONDS = 12  # past a heartbeat's time, after which the replica is given up
RPC_SECONDS = 30  # Some are answered between two steps.


class PoolClients:
    def __init__(self, pool: str) -> None:
        self._app = POOL_APP_PREFIX + pool
        # The pool may not exist yet. `options` makes the handle start following its replicas.
        handle = serve.get_deployment_handle(DEPLOYMENT, self._app, _check_exists=False)
        self._handle = handle.options()

    def live(self) -> set[str]:
        """The replicas that Serve would route to now. Redis leases start and end too loosely."""
        router = ROUTERS.get(self._app)
        return {replica.unique_id for replica in router.curr_replicas} if router else set()

    def client(self, replica: str) -> "ServeClient":
        return ServeClient(self._handle, replica)


@dataclass(eq=False)
class ServeClient:
    handle: Any
    replica: str
    _streams: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    _aborts: dict[str, asyncio.Task[None]] = field(default_factory=dict)

    def add(self, request: EngineRequest, on_output: Callable[[EngineOutput], None]) -> None:
        self._streams[request.id] = asyncio.create_task(self._stream(request, on_output))

    def abort(self, request_id: str) -> None:
        async def insist() -> None:  # The request itself may not have arrived yet.
            while request_id in self._streams:
                with contextlib.suppress(ReplicaLostError):
                    await self.rpc("abort", request_id)
                await asyncio.sleep(1)
            del self._aborts[request_id]

        if request_id not in self._aborts:
            self._aborts[request_id] = asyncio.create_task(insist())

    async def rpc(self, method: str, *args: object) -> Any:
        # By reference, since a result may pass gRPC's limit of 4 MB.
        with self._sent("rpc", (method, *args), _by_reference=True) as response:
            async with asyncio.timeout(RPC_SECONDS):
                return await response

    async def _stream(
        self, request: EngineRequest, on_output: Callable[[EngineOutput], None]
    ) -> None:
        output, pause = EngineOutput(request.id), HEARTBEAT_SECONDS
        try:
            with self._sent("generate", (request,), stream=True) as response:
                while not output.finish_reason:
                    async with asyncio.timeout(pause + LATE_SECONDS):
                        on_output(output := await anext(response))
                    pause = next_within(output, pause)
        except (ReplicaLostError, StopAsyncIteration) as error:
            on_output(EngineOutput.failure(request.id, EngineError("replica", "lost", str(error))))
        finally:
            del self._streams[request.id]

    @contextlib.contextmanager
    def _sent(self, method: str, args: tuple[object, ...], **options: Any) -> Iterator[Any]:
        handle = self.handle.options(method_name=method, session_id=self.replica, **options)
        # Serve tells calls apart by the request id in their context. Several calls made for one
        # request would share it and livelock; an empty context gets an id of its own.
        address = PROTOCOL_VERSION, self.replica
        response: Any = contextvars.Context().run(handle.remote, address, *args)
        try:
            yield response
        except (RayError, RayServeException, grpc.RpcError, TimeoutError) as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, BadBlockError):
                raise error.cause from None
            raise ReplicaLostError(f"replica {self.replica}: {type(error).__name__}") from error
        finally:
            response.cancel()  # or the replica works on for a caller that has left
