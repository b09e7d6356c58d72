"""The end of the link that asks."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import zmq

from actors.protocol import EngineError, EngineOutput, EngineRequest, LinkAddress, ReplicaLostError
from actors.replica import link
from actors.replica.link import Abort, AddWriter, Forget, Reply

OnOutput = Callable[[EngineOutput], None]

_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_context: "zmq.Context[Any]" = zmq.Context.instance()
_context.max_sockets = 16_384  # nine for each replica
_numbers = count()


class LinkClient:
    """Implements `EngineClient`. It connects when it is first used, and again after a loss."""

    def __init__(self, address: LinkAddress) -> None:
        self.address = address
        self._tokens, self._bulk = _Connection(self), _Connection(self)
        # Requests with images have a connection of their own, so that no other waits for an upload.
        # Their tokens come back on it, which is the way that is free.
        self._images = _Connection(self)

    def add(self, request: EngineRequest, on_output: OnOutput) -> None:
        (self._images if request.images else self._tokens).add(request, on_output)

    def abort(self, request_id: str) -> None:
        for connection in self._tokens, self._images:
            if request_id in connection.requests:
                connection.send([link.encode(Abort(request_id))])

    async def rpc(self, method: str, *args: Any) -> Any:
        connection, id = self._bulk if method in link.BULK_RPCS else self._tokens, next(_numbers)
        connection.calls[id] = answer = asyncio.Future[tuple[Reply, list[memoryview]]]()
        try:
            connection.send(link.pack_call(id, method, args))
            reply, blocks = await answer
        finally:
            connection.calls.pop(id, None)
        if reply.error:
            raise ReplicaLostError(reply.error)
        return link.unpack_result(method, reply, blocks)

    def close(self) -> None:
        for connection in self._tokens, self._bulk, self._images:
            connection.lose("it was closed")


class _Connection:
    def __init__(self, client: LinkClient) -> None:
        self.requests: dict[str, OnOutput] = {}
        self.calls: dict[int, asyncio.Future[tuple[Reply, list[memoryview]]]] = {}
        self._client, self._sockets = client, list[link.Socket]()
        self._adding: AddWriter | None = None
        self._images: dict[str, set[bytes]] = {}  # the names of each open request's
        self._users = Counter[bytes]()  # of each image that the other end holds

    def add(self, request: EngineRequest, on_output: OnOutput) -> None:
        if not self._adding:
            self._adding = AddWriter()
            asyncio.get_running_loop().call_soon(self._send_added)
        self._adding.write(request, self._users)
        if names := {link.image_name(request, image) for image in request.images}:
            self._images[request.id] = names
            self._users.update(names)
        self.requests[request.id] = on_output

    def send(self, frames: Sequence[Any]) -> None:
        self._send_added()  # An abort must not pass its request.
        try:
            (self._sockets or self._open())[0].send(frames)
        except zmq.ZMQError:
            self.lose("it takes no more messages")

    def lose(self, cause: str) -> None:
        """End all that is under way. The other end aborts it when it finds the connection gone."""
        if self._sockets:  # An event that nobody can take would block ZeroMQ's thread for good.
            self._sockets[0].socket.disable_monitor()
        for socket in self._sockets:
            socket.close()
        requests, problem = self.requests, f"the link to {self._client.address} is lost: {cause}"
        self._sockets, self.requests, self._adding = [], {}, None
        self._images, self._users = {}, Counter()
        for id, on_output in requests.items():
            on_output(EngineOutput.failure(id, EngineError("replica", "lost", problem)))
        for answer in self.calls.values():
            if not answer.done():
                answer.set_exception(ReplicaLostError(problem))

    def _send_added(self) -> None:
        adding, self._adding = self._adding, None
        if adding:
            self.send([link.encode(adding.message), *adding.images])

    def _open(self) -> list[link.Socket]:
        socket = link.new_socket(_context, zmq.DEALER)
        socket.plain_username, socket.plain_password = (
            link.USER.encode(),
            self._client.address.key.encode(),
        )
        socket.reconnect_ivl = -1  # A new connection would know nothing of the old one's requests.
        events = socket.get_monitor_socket(_ENDINGS, f"inproc://link-{next(_numbers)}")
        self._sockets = [link.Socket(socket, self._receive), link.Socket(events, self._ended)]
        socket.connect(self._client.address.url)
        return self._sockets

    def _ended(self, _: object) -> None:
        self._sockets[0].read()  # what came before
        self.lose("it was cut, refused or silent")

    def _receive(self, messages: list[list[memoryview]]) -> None:
        """If several steps have come, each request gets their tokens together."""
        merged: dict[str, EngineOutput] = {}
        for head, *blocks in messages:
            if isinstance(message := link.decode_answer(head), Reply):
                if (answer := self.calls.get(message.id)) and not answer.done():
                    answer.set_result((message, blocks))
                continue
            for output in message.outputs:
                if earlier := merged.pop(output.request_id, None):
                    if output.error:  # whose tokens nobody would look at
                        self._deliver(earlier)
                    else:
                        output.token_ids = [*earlier.token_ids, *output.token_ids]
                        output.logprobs = [*earlier.logprobs, *output.logprobs]
                    output.timing = output.timing or earlier.timing
                merged[output.request_id] = output
        for output in merged.values():
            self._deliver(output)

    def _deliver(self, output: EngineOutput) -> None:
        find = self.requests.pop if output.finish_reason else self.requests.get
        if on_output := find(output.request_id, None):
            on_output(output)
        if output.finish_reason and (names := self._images.pop(output.request_id, None)):
            self._users.subtract(names)
            if unused := [name for name in names if not self._users[name]]:
                for name in unused:
                    del self._users[name]
                self.send([link.encode(Forget(unused))])
