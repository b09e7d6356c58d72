import threading
from concurrent.futures import Future
from queue import SimpleQueue

import pytest

from actors.engine.core import Engine
from actors.protocol import EngineError, Load
from tests.fakes import PagedEcho, Unfinished, continuation, make_request, make_scheduler


class Troubled(PagedEcho):
    """Its device fails on token 666, and hangs on token 777 until released."""

    room = 1000  # tokens in a step

    def __init__(self):
        super().__init__()
        self.hanging, self.release, self.preparing = threading.Event(), threading.Event(), Future()

    def prepare(self, request, cached):
        return self.preparing

    def step(self, chunks):
        firsts = {chunk.tokens[0] for chunk in chunks}
        if 666 in firsts:
            raise RuntimeError
        if sum(chunk.stop - chunk.start for chunk in chunks) > self.room:
            raise MemoryError
        if 777 in firsts:
            self.hanging.set()
            self.release.wait(30)
        return super().step(chunks)


@pytest.fixture(params=[lambda model: model, Unfinished], ids=["in turn", "overlapped"])
def rig(request):
    reports, model = SimpleQueue(), Troubled()
    engine = Engine(make_scheduler(slots=2), request.param(model), reports.put)

    def run(*requests, ending=None):
        """Returns the tokens, and each request's last output."""
        engine.ask(lambda: list(map(engine._add, requests)))
        tokens, ends = [], {}
        while len(ends) < (ending or len(requests)):
            for output in reports.get(timeout=30):
                tokens += output.token_ids
                ends |= {output.request_id: output} if output.finish_reason else {}
        return tokens, ends

    yield engine, model, run
    model.release.set()
    engine.stop()


def test_every_token_is_reported_once_and_the_blocks_end_up_cached(rig):
    engine, _, run = rig
    assert run(make_request("a", range(40), 9))[0] == continuation(range(40), 9)
    assert engine.load == Load(running=0, waiting=0, held_blocks=0, cached_blocks=3)


def test_a_step_that_is_done_at_once_wastes_no_row_and_another_wastes_one(rig):
    engine, model, run = rig
    expected = continuation([1, 2], 3)
    for _ in range(2):  # The id is free as soon as its last output has gone.
        assert run(make_request("a", [1, 2], 9, stop_ids=frozenset(expected[-1:])))[0] == expected
    engine.stop()
    assert (model.computed, engine.scheduler.requests) == (8 if engine.runner is model else 10, {})


def test_a_device_that_fails_after_the_launch_ends_each_request_once(rig, monkeypatch):
    engine, model, run = rig
    submit = model.submit
    monkeypatch.setattr(model, "submit", lambda plan: submit(plan)._replace(result=lambda: 1 / 0))
    assert run(make_request("a", [1]))[1]["a"].error[:2] == ("replica", "failed")
    assert engine.ask(lambda: engine.scheduler.pool.held).result(30) == 0


def test_a_failed_device_sends_all_requests_elsewhere_and_blames_only_those_in_its_step(rig):
    engine, _, run = rig
    _, ends = run(*(make_request(str(token), [token]) for token in (666, 1, 2)))
    assert [ends[id].error[:2] for id in ("666", "1", "2")] == [
        ("replica", code) for code in ("failed", "failed", "refused")
    ]
    assert run(make_request("late", [1]))[1]["late"].error[:2] == ("replica", "refused")
    with pytest.raises(RuntimeError, match="a step failed"):
        engine.check_health()


def test_a_stuck_step_fails_the_health_check(rig, monkeypatch):
    engine, model, _ = rig
    engine.check_health()
    monkeypatch.setattr(engine, "_stuck_seconds", 0)
    engine.add(make_request("a", [777]))
    assert model.hanging.wait(30)
    with pytest.raises(RuntimeError, match="a step has been running"):
        engine.check_health()


def test_running_out_of_memory_shrinks_steps_and_on_one_token_ends_the_replica(rig):
    engine, model, run = rig
    model.room = 5
    assert run(make_request("a", range(40), 80))[0] == continuation(range(40), 80)
    engine.check_health()
    model.room = 0
    assert run(make_request("b", [1, 2, 3]))[1]["b"].error.scope == "replica"
    with pytest.raises(RuntimeError, match="MemoryError"):
        engine.check_health()


@pytest.mark.parametrize("error", [None, EngineError("request", "grammar", "bad")])
def test_a_request_that_is_being_prepared_holds_nobody_up(rig, error):
    engine, model, run = rig
    engine.add(make_request("slow", [1], grammar="slow"))
    assert list(run(make_request("other", [2]))[1]) == ["other"]
    model.preparing.set_result(error)
    assert run(ending=1)[1]["slow"].error == error


def test_a_request_that_is_aborted_before_its_turn_is_not_prepared(rig):
    engine, model, run = rig
    engine.add(make_request("slow", [1], grammar="slow"))
    engine.abort("slow")
    assert run(ending=1)[1]["slow"].finish_reason == "aborted"
    assert model.preparing.cancelled()


def test_a_request_that_is_being_prepared_can_be_aborted(rig):
    engine, model, run = rig
    model.preparing.set_running_or_notify_cancel()
    engine.add(make_request("slow", [1], grammar="slow"))
    engine.abort("slow")
    assert run(ending=1)[1]["slow"].finish_reason == "aborted"
    model.preparing.set_result(None)
    assert list(run(make_request("other", [2]))[1]) == ["other"]
