"""A mask that is late holds up only its own request, and changes no output."""

import random
import threading
from collections import defaultdict
from concurrent.futures import wait
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from actors.config import EngineSettings
from actors.engine.core import Engine
from actors.protocol import SamplingParams
from actors.worker import masks
from actors.worker.lanes import Lanes
from actors.worker.loading import load
from actors.worker.preprocessor import Prepared
from tests.fakes import Alternating, Overlap, Unfinished, make_request, make_scheduler, step
from tests.tiny import save_tiny_model


@pytest.fixture
def runner(tmp_path):
    return load(save_tiny_model(tmp_path), EngineSettings(kv_blocks=64, threads=1))[0]


class Stuck(Alternating):
    def __init__(self):
        self.release = threading.Event()

    def allowed(self, output):
        assert self.release.wait(30)
        return super().allowed(output)


@pytest.mark.parametrize("wrap", [lambda runner: runner, Unfinished], ids=["in turn", "overlapped"])
def test_another_tenant_finishes_while_a_mask_is_stuck(runner, wrap):
    reports, lanes, stuck = SimpleQueue(), Lanes(), Stuck()
    engine = Engine(make_scheduler(), wrap(runner), reports.put)

    def next_end():
        while not (ends := [each for each in reports.get(timeout=30) if each.finish_reason]):
            pass
        return ends[0].request_id, ends[0].finish_reason

    for tenant, matcher in ("slow", stuck), ("quick", Alternating()):
        runner.batch.prepared[tenant] = Prepared(masks.Masks(matcher, tenant, lanes))
        engine.add(make_request(tenant, [1, 2], 5, tenant))
    assert next_end() == ("quick", "length")
    stuck.release.set()
    assert next_end() == ("slow", "length")
    engine.stop()


@pytest.mark.parametrize("blocks", [64, 8], ids=["roomy", "preempted"])
@pytest.mark.parametrize("overlap", [False, True])
def test_late_masks_change_no_token_and_no_logprob(runner, monkeypatch, overlap, blocks):
    def outputs(lateness):
        def some(asked, _):
            wait(asked)
            return SimpleNamespace(done={mask for mask in asked if rng.random() >= lateness})

        rng, lanes, scheduler = random.Random(0), Lanes(), make_scheduler(blocks, budget=24)
        advance, sent = Overlap() if overlap else step, defaultdict(list)
        monkeypatch.setattr(masks, "wait", some)
        for n in range(5):
            sampling = SamplingParams(seed=n, frequency_penalty=0.5, logprobs=1)
            more = {"sampling": sampling, "scores_prompt": n == 1}
            if n:
                runner.batch.prepared[str(n)] = Prepared(masks.Masks(Alternating(), "acme", lanes))
            scheduler.add(make_request(str(n), [n] * (1 + 15 * (n % 3)), 40, **more))
        while scheduler.requests:
            for output in advance(scheduler, runner):
                sent[output.request_id] += [*output.token_ids, *output.logprobs]
        advance(scheduler, runner)
        return sent, scheduler.computed.total()

    (expected, least), (actual, computed) = outputs(0), outputs(0.4)
    assert actual == expected
    assert computed > least


def test_a_panic_in_a_mask_ends_its_request_alone(runner):
    class Panicking(Alternating):
        def allowed(self, output):
            raise BaseException("as Rust's do")

    reports, ends = SimpleQueue(), {}
    engine = Engine(make_scheduler(), runner, reports.put)
    for tenant, matcher in ("a", Panicking()), ("b", Alternating()):
        runner.batch.prepared[tenant] = Prepared(masks.Masks(matcher, tenant, Lanes()))
        engine.add(make_request(tenant, [1, 2], 5, tenant))
    while len(ends) < 2:
        ends |= {o.request_id: o.finish_reason for o in reports.get(timeout=30) if o.finish_reason}
    engine.stop()
    assert ends == {"a": "error", "b": "length"}
