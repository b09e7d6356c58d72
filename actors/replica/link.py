"""The link between a gateway, or a peer, and an engine: its messages, and what both ends share.

It is ZeroMQ, with a key for each replica. Messages are MessagePack, decoded into known types only.
Sealed blocks and images follow their message as frames of their own, so that they aren't encoded.
"""

import asyncio
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import zmq
from msgspec import Raw, Struct, msgpack

from actors.protocol import (
    EngineOutput,
    EngineRequest,
    Fork,
    Image,
    LinkAddress,
    LoadReport,
    Reading,
    ReplicaInfo,
    Running,
)
from actors.replica.standing import Standing
from cache.blocks import Entry
from cache.chains import Chain
from cache.keys import BlockHash
from cache.latest import Latest
from cache.shares import Share
from cache.tiers import Listing

SILENCE_SECONDS = 10.0  # after which either end gives the other up
QUEUED_MESSAGES = 4096  # at each end of a connection
MAX_MESSAGE_BYTES = 1 << 30
RECENT_PARTS = 32  # of requests, kept in case more of their choices follow
USER = "warmfront"

_Keys = list[BlockHash]
# Their arguments and results. The first may be large, and so get a connection of their own.
BULK_RPCS: dict[str, tuple[Any, Any]] = {
    "export": (tuple[_Keys, int], None),  # gives blocks
    "insert": (tuple[Chain, int], int),  # takes blocks
    "hottest": (tuple[str | None, int], list[Chain]),
    "locate": (tuple[list[_Keys]], list[list[int]]),
    "entries": (tuple[str], list[tuple[Entry, int]]),
    "tokenizer": (tuple[()], dict[str, bytes]),
    "pull": (tuple[Chain, LinkAddress], None),
    "fork": (tuple[BlockHash, list[int]], Fork),
}
RPCS = BULK_RPCS | {
    "describe": (tuple[()], ReplicaInfo),
    "set_shares": (tuple[dict[str, Share]], None),
    "running": (tuple[()], list[Running]),
    "cancel": (tuple[str], bool),
    "standing": (tuple[list[str]], Standing),
    # The rest are for the engine's own replica.
    "check_health": (tuple[()], None),
    "listings": (tuple[()], list[Listing]),
    "read_metrics": (tuple[()], Reading),
    "exchange_load": (tuple[dict[str, int]], tuple[dict[str, int], LoadReport]),
    "warm_up": (tuple[list[LinkAddress], str | None], None),
    "drain": (tuple[()], None),
    "hand_over": (tuple[list[LinkAddress]], None),
}


class Add(Struct, tag=True, array_like=True):
    """The requests of one turn of the event loop. What their choices share is in it once."""

    parts: list[Raw]
    requests: list[tuple[Raw, list[int]]]  # each without its large parts, and where those are
    images: list[bytes]  # the names of the frames that follow, which are kept until a `Forget`


class Forget(Struct, tag=True, array_like=True):
    """No open request on this connection has these images."""

    images: list[bytes]


class Abort(Struct, tag=True, array_like=True):
    request_id: str


class Rpc(Struct, tag=True, array_like=True):
    id: int
    method: str
    args: Raw


class EngineOutputs(Struct, tag=True, array_like=True):
    """One a step, with all that is for this end. An empty one is the heartbeat."""

    outputs: list[EngineOutput]


class Reply(Struct, tag=True, array_like=True):
    id: int
    result: Raw
    error: str = ""


encode = msgpack.Encoder().encode
decode_command = msgpack.Decoder(Add | Forget | Abort | Rpc).decode
decode_answer = msgpack.Decoder(EngineOutputs | Reply).decode
_decode_request = msgpack.Decoder(EngineRequest).decode
_PART_DECODERS = [
    msgpack.Decoder(kind).decode for kind in (list[int], _Keys, str, dict[int, float])
]


def pack_call(id: int, method: str, args: Sequence[Any]) -> list[Any]:
    args, blocks = (args[:-1], args[-1]) if method == "insert" else (args, ())
    return [encode(Rpc(id, method, Raw(encode(args)))), *blocks]


def unpack_args(call: Rpc, blocks: Sequence[memoryview]) -> tuple[Any, ...]:
    args: tuple[Any, ...] = msgpack.decode(call.args, type=RPCS[call.method][0])
    return (*args, blocks) if call.method == "insert" else args


def pack_reply(call: Rpc, result: Any) -> list[Any]:
    result, blocks = (None, result) if call.method == "export" else (result, ())
    return [encode(Reply(call.id, Raw(encode(result)))), *blocks]


def unpack_result(method: str, reply: Reply, blocks: Sequence[memoryview]) -> Any:
    return blocks if method == "export" else msgpack.decode(reply.result, type=RPCS[method][1])


def image_name(request: EngineRequest, image: Image) -> bytes:
    """With the root, or how long an image takes to cross would tell of other tenants' images."""
    return request.root + image.digest


class AddWriter:
    def __init__(self) -> None:
        self.message, self.images = Add([], [], []), list[bytes]()
        self._places: dict[int, tuple[int, object]] = {}  # by `id`, which holding the part reserves

    def write(self, request: EngineRequest, sent: Container[bytes] = ()) -> None:
        """The images that were `sent` before don't cross again."""
        for name, data in {image_name(request, each): each.data for each in request.images}.items():
            if name not in sent:
                self.message.images.append(name)
                self.images.append(data)
        images = tuple(each._replace(data=b"") for each in request.images)
        parts = request.prompt, request.keys, request.grammar, request.sampling.logit_bias
        sampling = replace(request.sampling, logit_bias={})
        rest = replace(request, prompt=[], keys=[], grammar="", sampling=sampling, images=images)
        self.message.requests.append((Raw(encode(rest)), [*map(self._place, parts)]))

    def _place(self, part: object) -> int:
        if id(part) not in self._places:
            self.message.parts.append(Raw(encode(part)))
            self._places[id(part)] = len(self._places), part
        return self._places[id(part)][0]


class AddReader:
    """Equal parts become one object, also when a request's choices come in several messages."""

    def __init__(self) -> None:
        self._decoded = Latest[tuple[bytes, int], Any](RECENT_PARTS)

    def read(
        self,
        parts: Sequence[bytes],
        rest: Raw,
        places: Sequence[int],
        images: Mapping[bytes, bytes] = {},
    ) -> EngineRequest:
        request = _decode_request(rest)
        request.images = tuple(
            each._replace(data=images[image_name(request, each)]) for each in request.images
        )
        request.prompt, request.keys, request.grammar, bias = (
            self._part(parts[place], kind) for kind, place in enumerate(places)
        )
        request.sampling = replace(request.sampling, logit_bias=bias)
        return request

    def _part(self, raw: bytes, kind: int) -> Any:
        if (part := self._decoded.get((raw, kind))) is None:
            part = _PART_DECODERS[kind](raw)
        self._decoded.put((raw, kind), part)
        return part


class Socket:
    """A ZeroMQ socket on the event loop. `receive` gets all the messages that have come at once."""

    def __init__(self, socket: "zmq.Socket[bytes]", receive: Callable[[list[list[Any]]], None]):
        self.socket, self._receive, self._loop = socket, receive, asyncio.get_running_loop()
        self._descriptor, self._reading_soon = socket.fileno(), False
        self._loop.add_reader(self._descriptor, self.read)
        self._read_soon()

    def send(self, frames: Sequence[Any]) -> None:
        """Never waits. Raises `zmq.Again` if the queue is full."""
        self._read_soon()  # Any use of a socket may swallow its signal that something has come.
        self.socket.send_multipart(frames, zmq.NOBLOCK, copy=False)

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)
        self.socket.close(0)

    def _read_soon(self) -> None:
        if not self._reading_soon:
            self._reading_soon = True
            self._loop.call_soon(self.read)

    def read(self) -> None:
        self._reading_soon, messages, socket = False, [], self.socket
        while not socket.closed and int(socket.getsockopt(zmq.EVENTS)) & _READABLE:
            messages.append([frame.buffer for frame in socket.recv_multipart(copy=False)])
        if messages:
            self._receive(messages)


_READABLE = int(zmq.POLLIN)


def new_socket(context: "zmq.Context[Any]", kind: int) -> "zmq.Socket[bytes]":
    """ZeroMQ's own thread checks the other end, so a long step isn't mistaken for silence."""
    socket: zmq.Socket[bytes] = context.socket(kind)
    socket.heartbeat_ivl = int(250 * SILENCE_SECONDS)
    socket.heartbeat_timeout = int(750 * SILENCE_SECONDS)
    socket.handshake_ivl = socket.connect_timeout = int(1000 * SILENCE_SECONDS)
    socket.sndhwm = socket.rcvhwm = QUEUED_MESSAGES
    socket.maxmsgsize, socket.linger = MAX_MESSAGE_BYTES, 0
    return socket
