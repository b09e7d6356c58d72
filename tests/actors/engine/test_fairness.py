from collections import Counter
from itertools import count, repeat

import pytest

from actors.protocol import FLEX, PRIORITY
from actors.replica.load import LoadReporter
from benchmarks.scheduling import result_of
from cache.shares import Share
from tests.fakes import (
    PagedEcho,
    continuation,
    make_request,
    make_scheduler,
    output_of,
    run_all,
    step,
)

_serial = count(1000)
THREE_TO_ONE = {"a": Share(3), "b": Share(1)}


@pytest.fixture(autouse=True, params=[0, 1], ids=["in turn", "overlapped"])
def lag(request, monkeypatch):
    """The steps that are left in flight."""
    monkeypatch.setattr(instant_step, "lag", request.param, raising=False)
    return request.param


def instant_step(scheduler):
    plans = vars(scheduler).setdefault("plans", [])
    plans.append(scheduler.schedule())
    if len(plans) <= instant_step.lag:
        return []
    return scheduler.commit(plan := plans.pop(0), result_of(scheduler, plan, repeat(0)))


def finish(scheduler, *asked):
    for each in asked:
        scheduler.add(each)
    while scheduler.requests:
        instant_step(scheduler)


def cold(tenant, length=100, max_tokens=1, **more):
    number = next(_serial)
    return make_request(str(number), [number] * length, max_tokens, tenant, **more)


def run(scheduler, backlog, steps, **shape):
    """Keep each tenant's number of cold requests in hand. Returns the tokens computed for each."""
    before = Counter(scheduler.computed)
    for _ in range(steps):
        have = Counter(request.tenant for request in scheduler.requests.values())
        for tenant in (Counter(backlog) - have).elements():
            scheduler.add(cold(tenant, **shape))
        instant_step(scheduler)
    return scheduler.computed - before


def steps_until_first_token(scheduler, order):
    request = scheduler.add(order)
    return next(n for n in range(1, 999) if (instant_step(scheduler), request.generated)[1])


@pytest.mark.parametrize(
    ("limits", "shape"),
    [
        ({"blocks": 999}, {}),
        ({"blocks": 999, "slots": 8}, {"length": 5, "max_tokens": 30}),
        ({"blocks": 48}, {"length": 30, "max_tokens": 30}),
    ],
    ids=["tokens", "slots", "blocks"],
)
def test_backlogged_tenants_are_served_by_weight_whatever_is_short(limits, shape):
    served = run(make_scheduler(shares=THREE_TO_ONE, **limits), {"a": 20, "b": 60}, 1500, **shape)
    assert served["a"] / served["b"] == pytest.approx(3, rel=0.1)


def test_service_on_other_replicas_counts():
    """`b` has all of one replica, so `a` should get nearly all of the other."""
    replicas = {name: make_scheduler(999, shares=dict.fromkeys("ab", Share())) for name in "xy"}
    reporters = {name: LoadReporter(scheduler) for name, scheduler in replicas.items()}
    served, news = Counter(), {}
    for _ in range(200):
        served += run(replicas["x"], {"a": 5, "b": 5}, 2) + run(replicas["y"], {"b": 5}, 2)
        for name in "xy":
            news, _ = reporters[name].exchange(news)
    assert 0.8 < served["a"] / served["b"] < 1
    assert replicas["x"].computed["b"] > 0.05 * replicas["x"].computed["a"], "and none starves"


@pytest.mark.parametrize("trickles", [False, True])
def test_an_idle_or_light_tenant_banks_no_credit(trickles):
    scheduler = make_scheduler(999)
    if trickles:
        scheduler.add(cold("b", 5, max_tokens=2000))
    run(scheduler, {"a": 5}, 500)
    served = run(scheduler, {"a": 5, "b": 6}, 40)
    assert abs(served["a"] - served["b"]) <= 256


@pytest.mark.parametrize("reason", ["tier", "cap"])
def test_a_queue_that_cannot_be_served_earns_a_newcomer_no_credit(reason):
    scheduler = make_scheduler(999, shares={"stuck": Share(cap=0.01 if reason == "cap" else 1)})
    for _ in range(3):
        scheduler.add(cold("stuck", max_tokens=3000, service_tier=FLEX if reason == "tier" else 1))
    run(scheduler, {"a": 5}, 400)
    served = run(scheduler, {"a": 5, "b": 5}, 40)
    assert abs(served["a"] - served["b"]) <= 256


def test_a_long_prefill_under_way_is_a_backlog_too():
    scheduler = make_scheduler(999, shares={"a": Share(9)})
    scheduler.add(cold("a", 4090))
    run(scheduler, {"b": 3}, 10)  # past the head start
    served = run(scheduler, {"b": 3}, 60)
    assert served["a"] / served["b"] == pytest.approx(9, rel=0.1)


def test_priority_orders_a_tenants_own_requests_and_nobody_elses():
    scheduler, ended = make_scheduler(slots=1, budget=256), []
    asked = [cold("a", priority=p) for p in (0, -9, -8, -7)] + [cold("b", priority=9)]
    for each in asked:
        scheduler.add(each)
    while scheduler.requests:
        ended += [output.request_id for output in instant_step(scheduler)]
    assert ended == [asked[n].id for n in (1, 4, 2, 3, 0)]


def test_a_cache_hit_is_cheap():
    scheduler = make_scheduler(999)
    finish(scheduler, make_request("first", range(801), 1, "a"))
    scheduler.computed.clear()
    warm = [scheduler.add(make_request(f"w{n}", [*range(800), n], 1, "a")) for n in range(50)]
    run(scheduler, {"b": 5}, 20)
    assert all(request.finish_reason for request in warm)
    assert scheduler.computed["a"] == 50


def test_warm_requests_pass_a_cold_one_but_not_forever():
    scheduler = make_scheduler(999, budget=16)
    finish(scheduler, make_request("first", range(161), 1, "a"))
    waiting, passed = scheduler.add(cold("a", 160)), 0
    while not waiting.started:
        passed += 1
        scheduler.add(make_request(f"w{passed}", [*range(160), *[passed] * 16], 1, "a"))
        instant_step(scheduler)
    assert 2 < passed < 50


@pytest.mark.parametrize("limits", [{"blocks": 999, "slots": 8}, {"blocks": 64}])
def test_a_newcomer_does_not_wait_for_a_flood_to_finish(limits, lag):
    scheduler = make_scheduler(**limits)
    run(scheduler, {"flood": 32}, 30, length=100, max_tokens=500)
    assert steps_until_first_token(scheduler, cold("chat", 64)) <= 2 + 2 * lag


@pytest.mark.parametrize("limits", [{"slots": 1}, {"blocks": 8}])
def test_a_higher_tier_preempts_a_lower_one_which_then_loses_nothing(limits):
    scheduler, model = make_scheduler(budget=200, **limits), PagedEcho()
    flex = scheduler.add(make_request("flex", range(100), 20, service_tier=FLEX))
    step(scheduler, model)
    default = scheduler.add(cold("acme", max_tokens=3))
    urgent = scheduler.add(cold("other", max_tokens=3, service_tier=PRIORITY))
    step(scheduler, model)
    assert (urgent.generated, default.generated, flex.blocks) == (1, 0, [])
    run_all(scheduler, model)
    assert (output_of(flex), flex.cached_tokens) == (continuation(range(100), 20), 0)


@pytest.mark.parametrize("limits", [{"slots": 4}, {"blocks": 30}])
def test_a_higher_tier_waits_one_step_at_most_for_its_victims(limits, lag):
    scheduler = make_scheduler(budget=999, **limits)
    run(scheduler, {"a": 2, "b": 2}, 5, max_tokens=50)
    urgent = cold("c", 300, service_tier=PRIORITY)
    assert steps_until_first_token(scheduler, urgent) == 1 + 2 * lag


def test_guaranteed_no_evict_admits_only_what_can_finish():
    scheduler = make_scheduler(12, capacity_policy="guaranteed_no_evict")
    run(scheduler, {"a": 6}, 5, length=10, max_tokens=80)
    assert len(scheduler.running) == 2
    assert steps_until_first_token(scheduler, cold("b", 10, service_tier=PRIORITY)) > 70


def test_a_request_expires_only_before_it_starts():
    scheduler = make_scheduler(slots=1)
    for name in "ab":
        scheduler.add(make_request(name, [1], 10, queue_seconds=0))
    instant_step(scheduler)
    scheduler.expire()
    assert {o.request_id: o.error for o in instant_step(scheduler)} == {
        "a": None,
        "b": ("request", "expired", ""),
    }


def test_steps_shrink_to_the_measured_time_limit_as_the_context_grows():
    scheduler, durations = make_scheduler(999, budget=4096, max_step_ms=150), []
    scheduler.set_shares({"a": Share(), "b": Share()})
    scheduler.add(cold("a", 4000))
    while scheduler.requests:
        plan = scheduler.schedule()
        (chunk,) = plan.scheduled
        durations.append(0.02 + sum(0.002 * (1 + p / 3000) for p in range(chunk.start, chunk.stop)))
        scheduler.pacer.observe(plan, durations[-1])
        scheduler.commit(plan, result_of(scheduler, plan, repeat(0)))
    assert all(0.13 < seconds < 0.17 for seconds in durations[5:-1])


def test_a_quiet_tenants_short_prompt_is_one_step_without_the_floods():
    scheduler = make_scheduler(999, budget=512, shares={"a": Share(), "b": Share()})
    run(scheduler, {"a": 4}, 30, length=400)
    request = scheduler.add(cold("b"))
    assert [(c.id, c.stop - c.start) for c in scheduler.schedule().scheduled] == [(request.id, 100)]


def test_steps_are_shorter_for_a_while_after_two_tenants_have_both_sent():
    now = [0.0]
    shares = {"a": Share(), "b": Share()}
    scheduler, contended = make_scheduler(shares=shares, clock=lambda: now[0]), []
    for tenant, now[0] in ("a", 0), ("a", 1), ("b", 2), ("b", 61), ("b", 63):
        finish(scheduler, cold(tenant))
        contended.append(scheduler.pacer.contended)
    assert contended == [False, False, True, True, False]


def test_only_a_fair_pool_of_several_tenants_caps_its_steps():
    def caps(tenants, **limits):
        scheduler = make_scheduler(**limits)
        scheduler.set_shares(dict.fromkeys(tenants, Share()))
        return scheduler.pacer.enabled

    assert [caps("ab"), caps("a"), caps("ab", scheduling="fcfs")] == [True, False, False]


def test_steps_are_capped_while_there_is_flex_work_even_for_one_tenant():
    scheduler = make_scheduler()
    request = scheduler.add(cold("a", service_tier=FLEX))
    assert scheduler.pacer.enabled
    scheduler.abort(request.id)
    assert not scheduler.pacer.enabled


class TestCacheShares:
    @staticmethod
    def hits(scheduler, tenant="quiet", **more):
        prompts = [[n] * 161 for n in range(4)]  # 40 blocks
        orders = [make_request(f"q{p[0]}", p, 1, tenant, **more) for p in prompts]
        requests = [scheduler.add(order) for order in orders]
        while not all(request.finish_reason for request in requests):
            instant_step(scheduler)
        return sum(request.cached_tokens for request in requests) / 640

    @pytest.mark.parametrize("flooders", [["x"], ["x", "y"]])
    @pytest.mark.parametrize("max_tokens", [1, 100])
    def test_a_tenant_within_its_share_keeps_its_hits(self, flooders, max_tokens):
        scheduler = make_scheduler(130)
        self.hits(scheduler)
        scheduler.add(cold("x", 5, max_tokens=99, service_tier=FLEX))
        instant_step(scheduler)
        served = run(
            scheduler,
            dict.fromkeys(flooders, 32),
            400 if max_tokens == 1 else 3000,
            max_tokens=max_tokens,
        )
        assert served.total() > 10 * 130 * 16
        assert self.hits(scheduler) == 1

    def test_an_unused_or_long_idle_share_is_lent(self):
        now = 0
        scheduler = make_scheduler(100, clock=lambda: now)
        self.hits(scheduler)
        now = 1000
        run(scheduler, {"x": 32}, 40, max_tokens=100)
        assert scheduler.pool.held > 90

    def test_a_cap_holds_even_when_the_pool_has_room(self):
        scheduler = make_scheduler(100, shares={"x": Share(cap=0.25)})
        for _ in range(200):
            run(scheduler, {"x": 32}, 1, max_tokens=20)
            assert scheduler.pool.accounts.usage("x") <= 25

    def test_a_cap_of_nothing_keeps_nothing_and_still_batches(self):
        scheduler = make_scheduler(100, budget=999, shares={"quiet": Share(cap=0)})
        assert (self.hits(scheduler), self.hits(scheduler), scheduler.pool.cached) == (0, 0, 0)
        run(scheduler, {"quiet": 4}, 1, max_tokens=5)
        assert len(scheduler.running) == 4

    def test_a_late_request_of_a_deleted_tenant_leaves_nothing_cached(self):
        scheduler = make_scheduler(100, shares={"quiet": Share(), "x": Share()})
        scheduler.set_shares({"x": Share()})
        self.hits(scheduler)
        assert (scheduler.pool.cached, list(scheduler.pool.shares)) == (0, ["x"])

    def test_a_purge_drops_cached_blocks_and_those_of_running_requests(self):
        scheduler = make_scheduler(100)
        self.hits(scheduler)
        self.hits(scheduler, "other")
        run(scheduler, {"quiet": 1}, 1, max_tokens=40)
        scheduler.set_shares({"quiet": Share(generation="2"), "other": Share()})
        finish(scheduler)
        assert (scheduler.pool.cached, self.hits(scheduler, "other")) == (40, 1)
