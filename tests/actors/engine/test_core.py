import threading
from queue import SimpleQueue

import pytest

from actors.engine.core import Engine
from actors.protocol import Load
from tests.fakes import PagedEcho, continuation, make_order, make_scheduler


class Troubled(PagedEcho):
    """Fails on token 666, and hangs on token 777 until released."""

    room = 1000  # tokens in a step

    def __init__(self):
        super().__init__()
        self.hanging, self.release = threading.Event(), threading.Event()

    def run(self, plan):
        if plan.chunks[0].tokens[0] == 666:
            raise RuntimeError
        if sum(chunk.stop - chunk.start for chunk in plan.chunks) > self.room:
            raise MemoryError
        if plan.chunks[0].tokens[0] == 777:
            self.hanging.set()
            self.release.wait(30)
        return super().run(plan)


@pytest.fixture
def rig():
    reports, model = SimpleQueue(), Troubled()
    engine = Engine(make_scheduler(), model, reports.put, drain=list)

    def run(order):
        engine.submit(order)
        updates = []
        while not (updates and updates[-1].finish_reason):
            report = reports.get(timeout=30)
            updates += report.updates
        return updates, report.load

    yield engine, model, run
    model.release.set()
    engine.stop()


def test_every_token_is_reported_once_and_the_blocks_end_up_cached(rig):
    _, _, run = rig
    updates, load = run(make_order("a", range(40), 9))
    assert [u.token for u in updates] == continuation(range(40), 9)
    assert load == Load(running=0, waiting=0, held_blocks=0, cached_blocks=3)


def test_a_failed_step_ends_its_requests_and_only_repeated_failures_end_the_replica(rig):
    engine, _, run = rig
    assert run(make_order("a", [666]))[0][-1].finish_reason == "error"
    assert run(make_order("b", [1]))[0][-1].finish_reason == "length"
    engine.check_health()
    for name in "cde":
        run(make_order(name, [666]))
    with pytest.raises(RuntimeError, match="3 steps failed"):
        engine.check_health()


def test_a_stuck_step_fails_the_health_check(rig, monkeypatch):
    engine, model, _ = rig
    engine.check_health()
    monkeypatch.setattr(engine, "_stuck_seconds", 0)
    engine.submit(make_order("a", [777]))
    assert model.hanging.wait(30)
    with pytest.raises(RuntimeError, match="a step has been running"):
        engine.check_health()


def test_running_out_of_memory_shrinks_steps_and_at_worst_fails_the_request(rig):
    engine, model, run = rig
    model.room = 5
    updates, _ = run(make_order("a", range(40), 80))
    assert [update.token for update in updates] == continuation(range(40), 80)
    model.room = 0
    assert [run(make_order(name, [1, 2, 3]))[0][-1].finish_reason for name in "wxyz"] == [
        "error"
    ] * 4
    engine.check_health()
