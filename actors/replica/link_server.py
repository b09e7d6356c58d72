"""The engine's end of the link."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import zmq
from msgspec import DecodeError, Raw, msgpack
from zmq.auth.thread import ThreadAuthenticator

from actors.protocol import EngineError, EngineOutput, EngineRequest, LinkAddress
from actors.replica import link
from actors.replica.link import Abort, Add, AddReader, EngineOutputs, Forget, Reply, Rpc

logger = logging.getLogger("ray.serve")

HEARTBEAT_SECONDS = 1.0
MOST_UNSENT = 100_000  # outputs, beyond a full queue; the gateway's requests are then aborted


class Served(Protocol):
    def add(self, request: EngineRequest, on_output: Callable[[EngineOutput], None]) -> None: ...

    def abort(self, request_id: str, error: EngineError | None = None) -> None: ...

    def rpc(self, method: str, *args: Any) -> Awaitable[Any]: ...


@dataclass(eq=False)
class _Gateway:
    name: bytes
    requests: set[str] = field(default_factory=set)
    unsent: list[EngineOutput] = field(default_factory=list)
    reader: AddReader = field(default_factory=AddReader)
    images: dict[bytes, bytes] = field(default_factory=dict)  # by name


class LinkServer:
    """It never waits for a gateway, so none can slow the engine."""

    def __init__(self, engine: Served, host: str) -> None:
        self._engine, self._context, key = engine, zmq.Context(), secrets.token_hex(16)
        self._guard = ThreadAuthenticator(self._context)
        self._guard.start()
        self._guard.configure_plain(passwords={link.USER: key})
        socket = link.new_socket(self._context, zmq.ROUTER)
        socket.plain_server, socket.router_mandatory, socket.ipv6 = True, True, ":" in host
        socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        self.address = LinkAddress(socket.getsockopt_string(zmq.LAST_ENDPOINT), key)
        self._socket, self._loop = link.Socket(socket, self._receive), asyncio.get_running_loop()
        self._gateways: dict[bytes, _Gateway] = {}  # those with requests, outputs or images
        self._tasks = {asyncio.create_task(self._beat())}

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._socket.close()
        self._guard.stop()

    def _receive(self, messages: list[list[memoryview]]) -> None:
        for sender, head, *blocks in messages:
            try:
                command, name = link.decode_command(head), bytes(sender)
            except DecodeError as error:
                logger.error("Dropping a message that isn't of this protocol: %s", error)
                continue
            match command:
                case Add():
                    if name not in self._gateways:
                        self._gateways[name] = _Gateway(name)
                    images = zip(command.images, map(bytes, blocks), strict=False)
                    self._gateways[name].images.update(images)
                    self._add(self._gateways[name], command)
                case Forget(unused) if name in self._gateways:
                    for image in unused:
                        self._gateways[name].images.pop(image, None)
                case Abort(request_id):
                    self._engine.abort(request_id)
                case Rpc():
                    self._tasks.add(
                        task := asyncio.create_task(self._answer(name, command, blocks))
                    )
                    task.add_done_callback(self._tasks.discard)

    def _add(self, gateway: _Gateway, message: Add) -> None:
        parts = [*map(bytes, message.parts)]
        for rest, places in message.requests:
            try:
                request = gateway.reader.read(parts, rest, places, gateway.images)
            except (DecodeError, LookupError, ValueError) as error:
                self._refuse(gateway, rest, error)
                continue
            gateway.requests.add(request.id)
            if request.suspect:  # If we die now, the gateway knows that it got this far.
                self._queue(gateway, EngineOutput(request.id))
                self._flush(gateway)
            self._engine.add(request, partial(self._queue, gateway))

    def _queue(self, gateway: _Gateway, output: EngineOutput) -> None:
        if not gateway.unsent:  # The rest of the step's outputs come before that runs.
            self._loop.call_soon(self._flush, gateway)
        gateway.unsent.append(output)
        if output.finish_reason:
            gateway.requests.discard(output.request_id)

    def _refuse(self, gateway: _Gateway, request: Raw, error: Exception) -> None:
        logger.error("Refusing a request that isn't of this protocol: %s", error)
        with contextlib.suppress(DecodeError, LookupError, TypeError):
            failure = EngineError("request", "failed", str(error))
            self._queue(gateway, EngineOutput.failure(msgpack.decode(request)["id"], failure))

    def _flush(self, gateway: _Gateway) -> None:
        try:
            self._socket.send([gateway.name, link.encode(EngineOutputs(gateway.unsent))])
        except zmq.Again:  # The heartbeat tries again.
            if len(gateway.unsent) > MOST_UNSENT:
                self._abort_all(gateway)
            return
        except zmq.ZMQError:  # It has gone.
            self._abort_all(gateway)
            gateway.images.clear()
        gateway.unsent = []

    def _abort_all(self, gateway: _Gateway) -> None:
        for id in list(gateway.requests):
            self._engine.abort(id, EngineError("replica", "refused", "the link is too slow"))

    async def _beat(self) -> None:
        """Sending is how a gateway is found to be gone while its requests only wait."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._gateways = {
                n: g for n, g in self._gateways.items() if g.requests or g.unsent or g.images
            }
            for gateway in self._gateways.values():
                gateway.reader = AddReader()  # so that no prompt is kept for long
                self._flush(gateway)

    async def _answer(self, name: bytes, call: Rpc, blocks: Sequence[memoryview]) -> None:
        try:
            result = await self._engine.rpc(call.method, *link.unpack_args(call, blocks))
            reply = link.pack_reply(call, result)
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            reply = [link.encode(Reply(call.id, Raw(link.encode(None)), problem))]
        with contextlib.suppress(zmq.ZMQError):  # It has gone.
            while True:
                with contextlib.suppress(zmq.Again):
                    return self._socket.send([name, *reply])
                await asyncio.sleep(HEARTBEAT_SECONDS)
