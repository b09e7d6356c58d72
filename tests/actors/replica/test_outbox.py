import pytest

from actors.protocol import EngineOutput
from actors.replica import outbox as outbox_module
from actors.replica.outbox import HEARTBEAT_SECONDS, Outbox, next_within

pytestmark = pytest.mark.anyio


async def test_the_first_token_goes_alone_and_the_rest_together():
    outbox = Outbox("a", lambda: 3600)
    outbox.put(EngineOutput("a", [1]))
    assert (await outbox.take()).token_ids == [1]
    for token, reason in (2, None), (3, None), (4, "length"):
        outbox.put(EngineOutput("a", [token], reason, 16))
    assert await outbox.take() == EngineOutput("a", [2, 3, 4], "length", 16, 0, [])


async def test_a_queued_request_still_says_that_its_replica_lives(monkeypatch):
    monkeypatch.setattr(outbox_module, "HEARTBEAT_SECONDS", 0)
    assert await Outbox("a", lambda: 0).take() == EngineOutput("a", [], logprobs=[])


async def test_a_long_prompts_logprobs_go_in_bounded_messages_in_order(monkeypatch):
    monkeypatch.setattr(outbox_module, "MOST_LOGPROBS", 4)
    outbox = Outbox("a", lambda: 3600)
    for start in range(0, 10, 2):
        outbox.put(EngineOutput("a", logprobs=[start, start + 1]))
    outbox.put(EngineOutput("a", [7], "length", logprobs=[10]))
    messages = [await outbox.take() for _ in range(3)]
    assert [m.logprobs for m in messages] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]


def test_heartbeats_thin_out_while_a_request_waits():
    pauses = [HEARTBEAT_SECONDS]
    for tokens in [], [], [], [], [], [7]:
        pauses.append(next_within(EngineOutput("a", tokens), pauses[-1]))
    assert pauses == [4, 8, 16, 32, 64, 64, 4]
