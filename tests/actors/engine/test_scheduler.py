from concurrent.futures import Future

import pytest

from actors.engine.plan import RequestResult, StepResult
from actors.protocol import EngineError
from cache.shares import Share
from tests.fakes import (
    Overlap,
    PagedEcho,
    continuation,
    make_request,
    make_scheduler,
    output_of,
    run_all,
    step,
)


def test_a_repeated_prompt_recomputes_its_last_token_without_writing_into_the_shared_one():
    scheduler, model, prompt = make_scheduler(), PagedEcho(), list(range(32))
    (first,) = run_all(scheduler, model, make_request("a", prompt))
    shared = scheduler.pool.match(first.keys)
    second = scheduler.add(make_request("b", prompt))
    plan = scheduler.schedule()
    assert (plan.scheduled[0].start, plan.scheduled[0].new_blocks[0]) == (31, shared[0])
    assert plan.scheduled[0].new_blocks[1] not in shared
    scheduler.commit(plan, model.submit(plan).result())
    run_all(scheduler, model)
    assert output_of(second) == output_of(first) == continuation(prompt, 4)
    assert (first.cached_tokens, second.cached_tokens, scheduler.pool.cached) == (0, 31, 2)


def test_a_prompts_end_is_copied_only_if_its_block_was_filled_and_all_but_one_token_match():
    scheduler, model, prompt = make_scheduler(), PagedEcho(), list(range(40))
    run_all(scheduler, model, make_request("short", prompt, 4))
    asked = [prompt, prompt, [*prompt[:-1], 99], [*prompt[:-2], 99, 39]]
    done = [run_all(scheduler, model, make_request("a", each, 12))[0] for each in asked]
    assert [request.cached_tokens for request in done] == [32, 39, 39, 32]
    assert list(map(output_of, done)) == [continuation(each, 12) for each in asked]


def test_generated_blocks_are_reused_by_the_next_turn():
    scheduler, model = make_scheduler(), PagedEcho()
    (first,) = run_all(scheduler, model, make_request("a", range(10), 40))
    (second,) = run_all(scheduler, model, make_request("b", [*first.tokens, 1, 2]))
    assert second.cached_tokens == 48


def test_one_tenant_never_hits_anothers_blocks():
    scheduler, model = make_scheduler(), PagedEcho()
    run_all(scheduler, model, make_request("a", range(40)))
    (other,) = run_all(scheduler, model, make_request("b", range(40), tenant="other"))
    assert other.cached_tokens == 0


def test_decodes_and_prefill_chunks_share_one_budget():
    scheduler, model = make_scheduler(budget=20), PagedEcho()
    scheduler.add(make_request("short", [7, 8], 10))
    step(scheduler, model)
    scheduler.add(make_request("long", range(100)))
    sizes = [(c.id, c.stop - c.start) for c in scheduler.schedule().scheduled]
    assert sizes == [("short", 1), ("long", 19)]


def test_a_prompt_larger_than_the_pool_is_refused_and_output_that_outgrows_it_ends():
    scheduler = make_scheduler(blocks=8)
    large = scheduler.add(make_request("large", range(200)))
    assert large.error == ("replica", "refused", "it takes 1 to 128 tokens, not 200")
    (request,) = run_all(scheduler, PagedEcho(), make_request("small", range(10), 500))
    assert (request.finish_reason, len(request.tokens)) == ("length", 129)


@pytest.mark.parametrize("overlap", [False, True])
def test_requests_that_together_outgrow_the_pool_are_preempted_and_lose_nothing(overlap):
    scheduler, model = make_scheduler(blocks=12), PagedEcho()
    prompts = [[n] * 10 for n in range(6)]
    asked = [make_request(str(p), p, 118) for p in prompts]
    requests = run_all(scheduler, model, *asked, step=Overlap() if overlap else step)
    assert [output_of(r) for r in requests] == [continuation(p, 118) for p in prompts]
    assert model.computed > 6 * 127, "some were preempted, and computed again"
    assert [r.cached_tokens for r in requests] == [0] * 6
    assert scheduler.pool.held == 0


def test_questions_that_arrive_together_prefill_their_document_once():
    scheduler, model = make_scheduler(blocks=128, budget=100), PagedEcho()
    orders = [make_request(str(n), [*range(320), n, n], 1) for n in range(32)]
    requests = run_all(scheduler, model, *orders)
    assert model.computed == 320 + 32 * 2
    assert [r.cached_tokens for r in requests] == [0] + [320] * 31


def test_a_step_that_never_ran_publishes_nothing():
    scheduler = make_scheduler()
    scheduler.add(make_request("a", range(40)))
    plan = scheduler.schedule()
    scheduler.abort("a")
    assert scheduler.pool.held == 3, "the step under way may still write to them"
    scheduler.commit(plan, StepResult({"a": RequestResult(error=EngineError("request", "failed"))}))
    (again,) = run_all(scheduler, PagedEcho(), make_request("b", range(40)))
    assert (again.cached_tokens, output_of(again)) == (0, continuation(range(40), 4))


@pytest.mark.parametrize("steps", [0, 1, 3], ids=["queued", "prefilling", "decoding"])
def test_cancelling_returns_everything(steps):
    scheduler, model = make_scheduler(), PagedEcho()
    scheduler.add(make_request("a", range(100), 50))
    for _ in range(steps):
        step(scheduler, model)
    scheduler.abort("a")
    assert not scheduler.schedule().scheduled
    assert (scheduler.pool.held, scheduler.requests, scheduler.running) == (0, {}, set())


@pytest.mark.parametrize("position", [1, 2])
def test_any_stop_id_ends_the_output(position):
    expected = continuation([1, 2], position + 1)
    order = make_request("a", [1, 2], 10, stop_ids=frozenset({99, expected[-1]}))
    (request,) = run_all(make_scheduler(), PagedEcho(), order)
    assert (output_of(request), request.finish_reason) == (expected, "stop")


@pytest.mark.parametrize("reason", ["stop", "aborted", "error"])
def test_a_request_that_ends_with_a_step_in_flight_says_so_at_once_and_lets_go_after(reason):
    scheduler, model, (token,) = make_scheduler(), PagedEcho(), continuation(range(15), 1)
    scheduler.add(make_request("a", range(15), 9, stop_ids=frozenset({token})))
    first, second = scheduler.schedule(), scheduler.schedule()
    result, extra = model.submit(first).result(), model.submit(second).result()
    if reason == "aborted":
        scheduler.abort("a")
    elif reason == "error":
        result = StepResult({"a": RequestResult(error=EngineError("request", "failed"))})
    assert [output.finish_reason for output in scheduler.commit(first, result)] == [reason]
    assert (scheduler.pool.held, scheduler.schedule().scheduled) == (1, [])
    assert (scheduler.commit(second, extra), scheduler.requests) == ([], {})
    assert (scheduler.pool.held, scheduler.pool.cached) == (0, reason == "stop")


def test_an_order_resumes_from_output_made_elsewhere():
    expected = continuation(range(10), 30)
    order = make_request("a", range(10), 30, output=tuple(expected[:25]))
    (request,) = run_all(make_scheduler(), PagedEcho(), order)
    assert output_of(request) == expected


def test_a_parked_request_lets_others_pass_until_its_future_is_done():
    scheduler, future = make_scheduler(), Future()
    scheduler.add(make_request("parked", [1])).kv_loading = future
    scheduler.add(make_request("other", [2], 1))
    assert [c.id for c in scheduler.schedule().scheduled] == ["other"]
    future.set_result(None)
    assert [c.id for c in scheduler.schedule().scheduled] == ["parked"]


def test_a_step_that_is_taken_back_is_halved_and_redoes_its_copies():
    scheduler, model, prompt = make_scheduler(), PagedEcho(), list(range(40))
    run_all(scheduler, model, make_request("first", prompt, 12))
    asked = prompt, list(range(100, 130))
    requests = [scheduler.add(make_request(str(each[0]), each, 12)) for each in asked]
    model.batch.update(plan := scheduler.schedule())
    scheduler.shrink(plan)
    plan = scheduler.schedule()
    assert sum(chunk.stop - chunk.start for chunk in plan.scheduled) == 31 // 2
    scheduler.commit(plan, model.submit(plan).result())
    run_all(scheduler, model)
    assert list(map(output_of, requests)) == [continuation(each, 12) for each in asked]
    assert (scheduler.hits, scheduler.preemptions) == ({("acme", "device"): 39}, {"acme": 1})


def test_a_plan_carries_only_what_changed():
    scheduler, model = make_scheduler(), PagedEcho()
    scheduler.add(make_request("a", range(31), 3))
    plans = []
    for _ in range(4):
        plans.append(plan := scheduler.schedule())
        scheduler.commit(plan, model.submit(plan).result())
    assert [[new.id for new in plan.new] for plan in plans] == [["a"], [], [], []]
    assert [len(plan.scheduled[0].new_blocks) for plan in plans[:3]] == [2, 0, 1]
    assert (plans[3].finished, model.batch.chunks) == (["a"], {})


def test_an_aborted_request_reports_how_much_of_its_prompt_it_computed():
    scheduler, model = make_scheduler(budget=40), PagedEcho()
    run_all(scheduler, model, make_request("a", range(33), 1))
    scheduler.add(make_request("b", range(200)))
    assert step(scheduler, model) == []
    scheduler.abort("b")
    (last,) = step(scheduler, model)
    assert (last.finish_reason, last.cached_tokens, last.computed_tokens) == ("aborted", 32, 40)


@pytest.mark.parametrize("running", [False, True])
def test_a_deleted_tenant_is_forgotten(running):
    scheduler, model = make_scheduler(shares={"gone": Share(), "acme": Share()}), PagedEcho()
    run_all(scheduler, model, make_request("a", range(40), tenant="gone"))
    scheduler.policy.charge_remote({"gone": 99})
    scheduler.add(make_request("b", range(40), 4 * running + 1, "gone"))
    step(scheduler, model)
    scheduler.set_shares({"acme": Share()})
    run_all(scheduler, model)
    parts = scheduler.policy, scheduler.pool.accounts, *scheduler._holdings._resources
    assert "gone" not in repr([scheduler.computed, *map(vars, parts)])
