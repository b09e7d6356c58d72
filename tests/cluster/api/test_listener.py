import asyncio
import socket

import httpx
import pytest
from ray.serve.config import HTTPOptions

from benchmarks.cluster import free_port
from cluster.api import listener
from cluster.api.listener import Listener, share_port

pytestmark = pytest.mark.anyio


class Endless:
    """Answers `/` at once, `/late` when it is let go, and anything else without end."""

    def __init__(self):
        self.begun, self.cancelled, self.go = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.sent = 0

    async def __call__(self, scope, receive, send):
        self.begun.set()
        try:
            if scope["path"] == "/late":
                await self.go.wait()
            await send({"type": "http.response.start", "status": 200})
            while scope["path"] not in ("/", "/late"):
                await send({"type": "http.response.body", "body": bytes(4096), "more_body": True})
                self.sent += 4096
                await asyncio.sleep(0)
            await send({"type": "http.response.body"})
        except asyncio.CancelledError:
            self.cancelled.set()
            raise


@pytest.fixture
async def rig(tmp_path):
    app, port = Endless(), free_port()
    server = Listener(
        app, options := HTTPOptions(host="127.0.0.1", port=port), share_port(options, tmp_path)
    )
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}") as http:
        yield app, server, http
    await server.drain()


def test_a_port_is_shared_within_a_cluster_and_with_no_other(tmp_path):
    (other := tmp_path / "other").mkdir()
    port = free_port()
    ours = [share_port(HTTPOptions(host="127.0.0.1", port=port), tmp_path) for _ in range(3)]
    while ours:  # for as long as any is left, whichever was first
        for _ in range(2):
            with pytest.raises(OSError, match=f"can't listen on 127.0.0.1 port {port}"):
                share_port(HTTPOptions(host="127.0.0.1", port=port), other)
        for each in ours.pop(0):
            each.close()
    for each in share_port(HTTPOptions(host="127.0.0.1", port=port), other):
        each.close()


async def test_a_client_that_leaves_cancels_its_request(rig):
    app, _, http = rig
    asking = asyncio.create_task(http.get("/late"))
    await app.begun.wait()
    asking.cancel()
    assert await app.cancelled.wait()


async def test_a_reader_that_stops_holds_its_writer_back_and_is_dropped(rig, monkeypatch):
    monkeypatch.setattr(listener, "STALL_SECONDS", 0.2)
    app, _, http = rig
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as reader:
        reader.sendall(b"GET /endless HTTP/1.1\r\nhost: localhost\r\n\r\n")
        await app.cancelled.wait()
    assert app.sent < 4 << 20


async def test_a_leaving_gateway_answers_what_it_has_and_then_closes_each_connection(rig):
    app, server, http = rig
    late = asyncio.create_task(http.get("/late"))
    await app.begun.wait()
    assert "connection" not in (await http.get("/")).headers
    draining = asyncio.create_task(server.drain())
    await asyncio.sleep(0)
    assert (await http.get("/")).headers["connection"] == "close"
    with pytest.raises(httpx.ConnectError):
        await http.get("/")
    assert not draining.done()
    app.go.set()
    assert ((await late).status_code, await draining) == (200, None)
