import gc

import pytest

from benchmarks import directory


@pytest.mark.anyio
async def test_it_routes_each_prompt_to_its_holder(redis_server, monkeypatch):
    monkeypatch.setattr(directory, "ENTRIES", 5000)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr("cache.connection.Breaker.call", lambda _, lookup: lookup())  # no deadline
    rounds = await directory.measure(redis_server.url, replicas=4)
    assert [len(each) for each in rounds] == [300] * 3
