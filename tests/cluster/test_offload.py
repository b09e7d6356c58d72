import asyncio
import os
import signal
import threading

import pytest

from cluster import offload
from cluster.errors import RequestError
from cluster.offload import LARGE, forks
from cluster.protocol.decoding import decode
from cluster.protocol.messages import Chat

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [1000] * n,
        lambda n: [1] * 100 + ["a" * 16 * n],
        lambda n: {"a": [{"b": [[]] * n}]},
        lambda n: b"[" + b"1," * n,
        lambda n: Chat(messages=[{"role": "user", "content": "a" * 16 * n}]),
    ],
)
def test_size_is_seen_at_any_depth(make):
    assert (offload.is_large(make(LARGE // 2)), offload.is_large(make(LARGE + 1))) == (False, True)


async def test_large_work_is_done_in_another_process_and_its_errors_come_back(monkeypatch):
    monkeypatch.setattr("json.loads", lambda _: {"done": "here"})
    padding = b" " * 256 * (LARGE + 1)
    assert await offload.in_process("a", decode, b"{}", 9) == {"done": "here"}
    assert await offload.in_process("a", decode, b"{}" + padding, 9) == {}
    with pytest.raises(RequestError, match="body: not JSON") as caught:
        await offload.in_process("a", decode, b"{" + padding, 9)
    assert caught.value.param == "body"


def test_a_fork_that_dies_harms_no_other_and_a_dead_server_is_started_again():
    with pytest.raises(forks.ForkLostError):
        forks.forked(signal.raise_signal, signal.SIGKILL)
    server = forks.forked(os.getppid)
    os.kill(server, signal.SIGKILL)
    forks.SERVER._process.wait()
    assert forks.forked(os.getppid) not in (server, os.getpid())


async def test_a_tenant_waits_for_its_own_work_alone_even_if_it_gave_that_up(monkeypatch, until):
    monkeypatch.setattr(offload, "TURNS", 1)
    gate, began = threading.Event(), []

    def work(name):
        began.append(name)
        assert gate.wait(60)

    first, second = (asyncio.create_task(offload.in_thread("a", work, n)) for n in (1, 2))
    await until(lambda: began)
    first.cancel()
    assert await offload.in_thread("b", len, "ab") == 2
    assert await offload.in_thread("a", len, "a", large=False) == 1
    assert began == [1]
    gate.set()
    await second
    assert began == [1, 2]


async def test_a_burst_of_one_tenant_lets_another_in():
    order = []

    async def arrive(tenant):
        await offload.take_turn(tenant)
        order.append(tenant)

    await asyncio.gather(*map(arrive, ["flood"] * 100 + ["quiet"]))
    assert order.index("quiet") == 1
