"""Where drafts come from, how long they are, and who pays for them."""

import math
import random
from dataclasses import replace

import pytest

from actors.engine.drafts import WINDOW, Drafter
from actors.engine.plan import ScheduledRequest, StepPlan
from actors.engine.speculation import StepCosts
from actors.protocol import FLEX, Image
from cache.checkpoints import KVCacheSpec
from cache.shares import Share
from tests.fakes import (
    BranchedEcho,
    Overlap,
    PagedEcho,
    continuation,
    make_request,
    make_scheduler,
    output_of,
    repetitive,
    run_all,
    step,
)


def echo(next_token, spec=None):
    model = BranchedEcho(16, spec or KVCacheSpec())
    model.next_token = next_token
    return model


def cycle(context):
    return (context[-1] + 1) % 40


def guess(prompt, recent="", forced=(), **more):
    request = make_scheduler().add(make_request("a", prompt, **more))
    request.forced = forced
    return Drafter(request).guess(recent).tokens


def test_a_guess_follows_the_longest_match_and_the_latest_of_equals():
    assert guess([1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3])[:2] == [7, 9]
    assert guess([2, 3, 7, 2, 3, 8, 2, 3])[:5] == [8, 2, 3, 8, 2]
    assert guess([1, 2, 3]) == []


def test_a_guess_goes_on_after_the_tokens_that_are_forced():
    assert guess([5, 6, 7, 8, 1], forced=[5, 6])[:4] == [5, 6, 7, 8]


def test_neither_an_image_nor_what_is_past_the_window_is_drafted():
    assert guess([1, 9, 9, 2, 1], images=(Image(1, 3, b"", b""),)) == []
    assert guess([1, *[2] * WINDOW, 1]) == []


@pytest.mark.parametrize("advance", [lambda: step, Overlap])
@pytest.mark.parametrize("spec", [KVCacheSpec(), KVCacheSpec(2, 1)])
def test_output_is_the_same_through_preemption(advance, spec):
    scheduler = make_scheduler(spec.blocks_to_run(12), speculation="ngram", spec=spec)
    asked = [make_request(str(n), [n, 0, 1, 2], 120) for n in range(4)]
    for request in run_all(scheduler, echo(repetitive, spec), *asked, step=advance()):
        assert output_of(request) == continuation(request.prompt, 120, repetitive)
    assert scheduler.preemptions
    assert 0 < scheduler.speculator.accepted["acme"] < scheduler.speculator.drafted["acme"]


@pytest.mark.parametrize("advance", [lambda: step, Overlap])
def test_copying_takes_few_steps_and_ends_at_a_stop_id(advance):
    scheduler, advance, steps = make_scheduler(speculation="auto"), advance(), []
    asked = make_request("a", [*range(40), *range(20)], 99, stop_ids=frozenset([15]))
    (request,) = run_all(scheduler, echo(cycle), asked, step=lambda *a: steps.append(advance(*a)))
    assert output_of(request) == [*range(20, 40), *range(16)]
    assert [token for new in steps for each in new for token in each.token_ids] == output_of(
        request
    )
    assert len(steps) <= 9


@pytest.mark.parametrize(("streams", "advance"), [(16, lambda: step), (1, Overlap)])
def test_unlikely_drafts_cost_a_batch_no_rows_and_a_gpu_no_overlap(streams, advance):
    scheduler = make_scheduler(256, speculation="auto")
    asked = [make_request(str(n), [n, 60 + n], 60) for n in range(streams)]
    run_all(scheduler, PagedEcho(), *asked, step=advance())
    assert scheduler.speculator.drafted.total() <= streams


SHARES = {"acme": Share(generation="1"), "other": Share(generation="1")}


@pytest.mark.parametrize(
    ("then", "second", "drafts"),
    [
        ({}, {}, True),
        ({}, {"tenant": "other"}, False),
        ({}, {"root": b"another salt"}, False),
        ({"acme": Share(generation="2")}, {}, False),
        ({"acme": Share(cap=0, generation="1")}, {}, False),
    ],
)
def test_an_output_is_drafted_only_under_its_root_while_that_may_be_cached(then, second, drafts):
    scheduler, model = make_scheduler(shares=SHARES, speculation="ngram"), echo(cycle)
    run_all(scheduler, model, first := make_request("a", [0], 30, generation="1"))
    scheduler.set_shares(SHARES | then)
    run_all(scheduler, model, replace(first, id="b", **second))
    assert bool(scheduler.speculator.drafted.total()) == drafts


def test_nothing_is_kept_of_a_tenant_that_caches_nothing():
    scheduler, model = (
        make_scheduler(shares={"acme": Share(cap=0)}, speculation="ngram"),
        echo(cycle),
    )
    for name in "ab":
        run_all(scheduler, model, make_request(name, [0], 30))
    assert not scheduler.speculator.drafted


def test_a_tenant_is_charged_for_its_drafts_and_they_never_slow_a_higher_tier(monkeypatch):
    scheduler, model, charged = make_scheduler(speculation="ngram"), echo(cycle), []
    monkeypatch.setattr(scheduler.policy, "charge", lambda served: charged.append(dict(served)))
    prompt = [*range(40), *range(9)]
    flex = make_request("b", prompt, 9, "other", service_tier=FLEX)
    run_all(scheduler, model, make_request("a", prompt, 120), flex)
    assert set(scheduler.speculator.drafted) == {"acme"}
    assert sum(sum(each.values()) for each in charged) == model.computed


def test_a_recurrent_model_is_given_no_drafts():
    scheduler = make_scheduler(speculation="auto", spec=(spec := KVCacheSpec(0, 0, 2)))
    run_all(scheduler, echo(cycle, spec), make_request("a", range(40), 60))
    assert not scheduler.speculator.drafted


def test_drafts_are_not_taken_for_a_prefill():
    pacer = make_scheduler().pacer
    pacer.observe(StepPlan(scheduled=[ScheduledRequest("a", 9, 27, 1, [], draft=[0] * 17)]), 0.03)
    assert pacer.tokens_per_second == math.inf


@pytest.mark.parametrize("row", [0.005, 0.15])
def test_the_cost_of_rows_is_learned_from_noisy_steps(row):
    costs, rng = StepCosts(), random.Random(0)
    for number in range(600):
        drafted, drift = rng.choice([0, 0, 2, 8, 17]), 1 + number / 300
        costs.observe(1, drafted, drift * (1 + row * drafted) * rng.uniform(0.9, 1.1))
    assert costs.slowdown(1, 17) == pytest.approx(1 + 17 * row, rel=0.25)
