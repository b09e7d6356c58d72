import pytest

from actors.engine.request import Update
from actors.protocol import HEARTBEAT_SECONDS, EngineOutput
from actors.replica import outbox as outbox_module
from actors.replica.outbox import Outbox

pytestmark = pytest.mark.anyio


async def test_the_first_token_goes_alone_and_the_rest_together():
    outbox = Outbox("r", lambda: 3600)
    messages = outbox.messages()
    outbox.put(Update("a", 1, None, 16))
    assert await anext(messages) == ("r", [1], 16, None, [])
    for token, reason in (2, None), (3, None), (4, "length"):
        outbox.put(Update("a", token, reason, 16))
    assert [message async for message in messages] == [("r", [2, 3, 4], 16, "length", [])]


async def test_a_queued_request_still_says_that_its_replica_lives(monkeypatch):
    monkeypatch.setattr(outbox_module, "HEARTBEAT_SECONDS", 0)
    assert await anext(Outbox("r", lambda: 0).messages()) == ("r", [], None, None, [])


async def test_a_long_prompts_scores_go_in_bounded_messages_in_order(monkeypatch):
    monkeypatch.setattr(outbox_module, "MOST_SCORES", 4)
    outbox = Outbox("r", lambda: 3600)
    for start in range(0, 10, 2):
        outbox.put(Update("a", None, None, 0, [start, start + 1]))
    outbox.put(Update("a", 7, "length", 0, [10]))
    messages = [(message.tokens, message.scores) async for message in outbox.messages()]
    assert messages == [([], [0, 1, 2, 3]), ([], [4, 5, 6, 7]), ([7], [8, 9, 10])]


def test_heartbeats_thin_out_while_a_request_waits():
    preemptions = [HEARTBEAT_SECONDS]
    for tokens in [], [], [], [], [], [7]:
        preemptions.append(EngineOutput("r", tokens, None, None).next_within(preemptions[-1]))
    assert preemptions == [4, 8, 16, 32, 64, 64, 4]
