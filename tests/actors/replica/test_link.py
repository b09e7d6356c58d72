"""The link, with a fake engine behind it and a relay in between that can cut or freeze it."""

import asyncio
import contextlib
import math
from dataclasses import replace
from operator import attrgetter

import pytest

from actors.protocol import EngineOutput, Image, ReplicaLostError, SamplingParams
from actors.replica import link, link_server
from actors.replica.link_client import LinkClient
from actors.replica.link_server import LinkServer
from tests.fakes import make_request

pytestmark = pytest.mark.anyio


class Scripted:
    def __init__(self):
        self.open, self.added, self.aborted = {}, asyncio.Queue(), asyncio.Queue()

    def add(self, request, on_output):
        self.open[request.id] = on_output
        self.added.put_nowait(request)

    def abort(self, request_id, error=None):
        self.aborted.put_nowait(request_id)

    async def rpc(self, method, *args):
        return method == "cancel" or 1 / 0

    def step(self, token, reason=None):
        for id, on_output in self.open.items():
            on_output(EngineOutput(id, [token], reason))


class Relay:
    def __init__(self, url):
        self.flowing, self._writers, self._port = asyncio.Event(), [], int(url.rpartition(":")[2])
        self.flowing.set()
        self.passed, self.most = (
            0,
            math.inf,
        )  # bytes: in all, and one way before a connection stalls

    async def serve(self, reader, writer):
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += writer, their_writer
        await asyncio.gather(self._pass(reader, their_writer), self._pass(their_reader, writer))

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _pass(self, reader, writer):
        own = 0
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                own, self.passed = own + len(data), self.passed + len(data)
                while own > self.most:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                await self.flowing.wait()
                writer.write(data)


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 2)
    monkeypatch.setattr(link_server, "HEARTBEAT_SECONDS", 0.05)
    server = LinkServer(engine := Scripted(), "127.0.0.1")
    relay = Relay(server.address.url)
    listening = await asyncio.start_server(relay.serve, "127.0.0.1", 0)
    url = f"tcp://127.0.0.1:{listening.sockets[0].getsockname()[1]}"
    yield engine, relay, (client := LinkClient(server.address._replace(url=url)))
    for each in client, server, listening:
        each.close()
    relay.cut()


async def begin(engine, client, id="a", **more):
    client.add(make_request(id, [1], **more), (outputs := asyncio.Queue()).put_nowait)
    await engine.added.get()
    return outputs


async def test_one_message_carries_all_of_a_steps_tokens(rig, monkeypatch):
    (engine, _, client), sizes, decode = rig, [], link.decode_answer
    queues = [await begin(engine, client, str(n)) for n in range(40)]
    monkeypatch.setattr(
        link, "decode_answer", lambda raw: sizes.append(len((m := decode(raw)).outputs)) or m
    )
    engine.step(7)
    assert [(await queue.get()).token_ids for queue in queues] == [[7]] * 40
    assert list(filter(None, sizes)) == [40]


async def test_steps_that_are_read_together_give_one_output(rig):
    engine, _, client = rig
    outputs = await begin(engine, client)
    steps = [
        link.EngineOutputs([EngineOutput("a", [n], None if n < 2 else "stop")]) for n in range(3)
    ]
    client._tokens._receive([[link.encode(step)] for step in steps])
    assert outputs.get_nowait() == EngineOutput("a", [0, 1, 2], "stop", logprobs=[])


@pytest.mark.parametrize("fault", ["cut", "frozen"])
async def test_a_lost_link_ends_its_requests_at_both_ends_and_is_made_again(rig, fault):
    engine, relay, client = rig
    outputs = await begin(engine, client)
    relay.cut() if fault == "cut" else relay.flowing.clear()
    assert (await outputs.get()).error[:2] == ("replica", "lost")
    assert await engine.aborted.get() == "a"
    relay.flowing.set()
    assert await client.rpc("cancel", "a")


async def test_a_wrong_key_reaches_nothing(rig):
    engine, _, client = rig
    stranger = LinkClient(client.address._replace(key="guess"))
    stranger.add(make_request("a", [1]), (outputs := asyncio.Queue()).put_nowait)
    assert (await outputs.get()).error.code == "lost"
    assert await client.rpc("cancel", "a")
    assert engine.open == {}


async def test_a_bad_message_or_a_failed_call_harms_nothing_else(rig):
    _, _, client = rig
    client._tokens.send([b"\x80\x04not ours"])
    for method, cause in ("stop", "KeyError"), ("running", "ZeroDivisionError"):
        with pytest.raises(ReplicaLostError, match=cause):
            await client.rpc(method)
    assert await client.rpc("cancel", "a")


async def test_a_resumed_request_gets_a_receipt(rig):
    engine, _, client = rig
    assert (await (await begin(engine, client, suspect=True)).get()).finish_reason is None


async def test_a_full_queue_loses_nothing_and_past_a_bound_ends_the_requests(rig, monkeypatch):
    def full(*_):
        raise link_server.zmq.Again

    engine, _, client = rig
    outputs, tokens = await begin(engine, client), []
    monkeypatch.setattr(link_server, "MOST_UNSENT", 2)
    with monkeypatch.context() as patch:
        patch.setattr(link.Socket, "send", full)
        for token in range(3):
            engine.step(token)
        assert await engine.aborted.get() == "a"
    while len(tokens) < 3:
        tokens += (await outputs.get()).token_ids
    assert tokens == [0, 1, 2]


async def test_a_request_that_the_engine_cannot_read_fails_alone_and_does_not_hang(rig):
    engine, _, client = rig
    client.add(make_request("a", [1], max_tokens=1.5), (outputs := asyncio.Queue()).put_nowait)
    await begin(engine, client, "b")
    assert (await outputs.get()).error[:2] == ("request", "failed")


def choices(count):
    first = make_request("a", range(40), grammar="start: /a+/")
    sampling = SamplingParams(logit_bias=dict.fromkeys(range(1000), 0.5))
    return [replace(first, id=str(n), sampling=replace(sampling, choice=n)) for n in range(count)]


async def test_what_choices_share_is_sent_once_a_turn_and_held_once(rig, monkeypatch):
    (engine, _, client), sizes, decode = rig, [], link.decode_command
    monkeypatch.setattr(link, "decode_command", lambda raw: sizes.append(len(raw)) or decode(raw))
    monkeypatch.setattr(link_server, "HEARTBEAT_SECONDS", 999)
    await asyncio.sleep(0.1)  # past the one beat that is due, which would forget the parts
    sent, received = choices(9), []
    for turn in sent[:8], sent[8:]:
        for request in turn:
            client.add(request, lambda _: None)
        received += [await engine.added.get() for _ in turn]
    assert list(map(vars, received)) == list(map(vars, sent))
    assert len(sizes) == 2
    assert sizes[0] < 2 * sizes[1]
    shared = attrgetter("prompt", "keys", "grammar", "sampling.logit_bias")
    assert len({id(part) for request in received for part in shared(request)}) == 4


async def test_an_abort_never_passes_its_request(rig, monkeypatch):
    engine, _, client = rig
    monkeypatch.setattr(engine, "abort", lambda id: engine.aborted.put_nowait(id in engine.open))
    client.add(make_request("a", [1]), lambda _: None)
    client.abort("a")
    assert await engine.aborted.get()


PHOTO = (Image(0, 1, b"digest", bytes(range(256)) * 4096),)


async def test_an_image_crosses_once_for_all_choices_and_is_kept_no_longer(rig):
    engine, relay, client = rig
    queues, arrived = [asyncio.Queue() for _ in range(4)], []

    async def add(n):
        client.add(make_request(str(n), [1], images=PHOTO), queues[n].put_nowait)
        arrived.append((await engine.added.get()).images)

    await add(0)
    await add(1)
    engine.open.pop("0")(EngineOutput("0", [7], "stop"))
    await queues[0].get()
    await add(2)
    assert arrived == [PHOTO] * 3
    assert arrived[0][0].data is arrived[2][0].data
    assert relay.passed < 2 * len(PHOTO[0].data)
    client.abort("2")
    assert await engine.aborted.get() == "2"
    engine.step(7, "stop")
    await queues[2].get()
    await add(3)
    assert arrived[3] == PHOTO
    assert arrived[3][0].data is not arrived[0][0].data


async def test_a_request_does_not_wait_for_anothers_image(rig):
    engine, relay, client = rig
    relay.most = 1 << 16
    client.add(make_request("photo", [1], images=PHOTO), lambda output: None)
    outputs = await begin(engine, client, "text")
    engine.step(7)
    assert ((await outputs.get()).token_ids, list(engine.open)) == ([7], ["text"])
    relay.most = math.inf
    assert (await engine.added.get()).images == PHOTO
