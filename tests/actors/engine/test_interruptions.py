"""An encoder's step gives way to those who outrank it."""

from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest

from actors.config import EngineSettings
from actors.engine.core import Engine
from actors.protocol import FLEX
from actors.worker.loading import load
from benchmarks.scheduling import scheduler_for
from tests.fakes import make_request
from tests.pooling import save_tiny_pooling


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    settings = EngineSettings(device="cpu", kernels="reference", threads=1)
    return load(save_tiny_pooling(tmp_path_factory.mktemp("bert")), settings)


def request(name, tenant, length=9, **more):
    return make_request(name, range(4, 4 + length), 1, tenant, unsplit=((0, length),), **more)


def outputs_of(encoder, first, meanwhile, count=2, **settings):
    """`meanwhile` gets the engine in the middle of the step that computes `first`."""
    (runner, info), reports, pauses = encoder, SimpleQueue(), iter(range(10**6))
    scheduler = scheduler_for(runner, replace(info, settings=replace(info.settings, **settings)))
    engine = Engine(scheduler, runner, lambda outputs: [*map(reports.put, outputs)])

    def pause():
        if next(pauses) == 4:
            meanwhile(engine)
        engine._give_way()

    runner.pause_with(pause)
    engine.add(first)
    outputs = [reports.get(timeout=30) for _ in range(count)]
    engine.stop()
    assert not scheduler.requests
    assert scheduler.pool.free == scheduler.pool.total
    return outputs


@pytest.mark.parametrize(
    ("paused", "newcomer", "settings", "passes"),
    [
        ({}, {"tenant": "other"}, {}, True),
        ({"service_tier": FLEX}, {"tenant": "acme"}, {}, True),
        ({}, {"tenant": "acme"}, {}, False),
        ({}, {"tenant": "other", "service_tier": FLEX}, {}, False),
        ({}, {"tenant": "other"}, {"scheduling": "fcfs"}, False),
        ({}, {"tenant": "other"}, {"max_running": 1}, False),
    ],
)
def test_only_a_higher_rank_passes_and_no_result_changes(
    encoder, paused, newcomer, settings, passes
):
    long, short = request("long", "acme", 200, **paused), request("short", **newcomer)
    outputs = outputs_of(encoder, long, lambda engine: engine.add(short), **settings)
    assert [each.request_id for each in outputs] == ["long", "short"][:: -1 if passes else 1]
    for output in outputs:
        asked = long if output.request_id == "long" else short
        (alone,) = outputs_of(encoder, asked, lambda _: None, count=1)
        assert (output.finish_reason, output.computed_tokens) == ("stop", len(asked.prompt))
        found, expected = (np.frombuffer(each.pooled, "<f4") for each in (output, alone))
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_paused_request_can_be_aborted_and_its_id_used_again(encoder):
    def again(engine):
        engine.abort("same")
        engine.add(request("same", "other"))

    aborted, answered = outputs_of(encoder, request("same", "acme", 200), again)
    assert (aborted.finish_reason, aborted.pooled) == ("aborted", b"")
    assert (answered.finish_reason, answered.computed_tokens) == ("stop", 9)
