import asyncio
from types import SimpleNamespace

import pytest

from actors.replica.async_engine import AsyncEngine
from tests.fakes import make_order, make_scheduler

pytestmark = pytest.mark.anyio


async def test_an_order_that_is_still_being_equipped_is_listed_and_can_be_cancelled():
    begun = asyncio.Event()

    async def equip(_):
        begun.set()
        await asyncio.Event().wait()

    orders = AsyncEngine("r", make_scheduler(), SimpleNamespace(equip=equip))

    async def reasons():
        order = make_order("call-0-try", [1, 2, 3], grammar="slow")
        return [message.finish_reason async for message in orders.run(order, eager=True)]

    running = asyncio.create_task(reasons())
    await begun.wait()
    (row,) = orders.listed()
    assert (row["id"], row["state"], row["prompt_tokens"]) == ("call", "waiting", 3)
    assert (orders.cancel("other"), orders.cancel("call")) == (False, True)
    assert (await running)[-1] == "cancelled"
    assert (orders.listed(), orders.cancel("call")) == ([], False)
