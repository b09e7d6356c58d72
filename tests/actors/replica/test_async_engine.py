import asyncio
from concurrent.futures import Future

import pytest

from actors.replica.async_engine import AsyncEngine
from cache.tiers import Tiers
from tests.fakes import PagedEcho, make_request, make_scheduler

pytestmark = pytest.mark.anyio


async def test_a_request_that_is_still_being_prepared_is_listed_and_can_be_cancelled():
    model, outputs = PagedEcho(), asyncio.Queue()
    model.prepare = lambda request: Future()
    engine = AsyncEngine("r", make_scheduler(), model, Tiers(1, {}), None, list, 60)
    engine.add(make_request("parent-0-try", [1, 2, 3], grammar="slow"), outputs.put_nowait)
    await engine.read_metrics()
    (row,) = await engine.running()
    assert (row["id"], row["state"], row["prompt_tokens"]) == ("parent", "waiting", 3)
    assert (await engine.cancel("other"), await engine.cancel("parent")) == (False, True)
    assert (await outputs.get()).error.code == "cancelled"
    assert (await engine.running(), await engine.cancel("parent")) == ([], False)
    engine.core.stop()
