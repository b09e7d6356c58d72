"""Windows and recurrent states, on a runner that checks every position that it reads."""

from concurrent.futures import Future

import pytest

from actors.engine.plan import RequestResult
from benchmarks.scheduling import step
from cache.checkpoints import KVCacheSpec
from cache.shares import Share
from cluster.routing.inflight import InflightTracker
from cluster.routing.protocols import Request
from tests.fakes import (
    BranchedEcho,
    Overlap,
    continuation,
    make_request,
    make_scheduler,
    output_of,
    run_all,
)

HYBRID, WINDOWED = KVCacheSpec(state_blocks=3), KVCacheSpec(window_groups=5, window_blocks=4)
DOCUMENT = list(range(1000, 1600))
both_ways = pytest.mark.parametrize("stepper", [lambda: step, Overlap], ids=["in turn", "overlap"])


def rig(spec, blocks=2000, **more):
    return make_scheduler(blocks, spec=spec, **more), BranchedEcho(16, spec)


def ask(scheduler, runner, prompt, max_tokens=4, step=step, **more):
    (request,) = run_all(scheduler, runner, make_request("", prompt, max_tokens, **more), step=step)
    assert output_of(request) == continuation(prompt, max_tokens)
    return request


@both_ways
@pytest.mark.parametrize("spec", [HYBRID, WINDOWED])
def test_each_turn_of_a_chat_reuses_nearly_all_of_the_last(spec, stepper):
    (scheduler, runner), history, step = rig(spec), [], stepper()
    for turn, answer in enumerate([1, 15, 16, 33, 47, 90, 5]):
        request = ask(scheduler, runner, history + [turn] * (20 + 13 * turn), answer, step)
        assert len(history) - request.cached_tokens < 64
        history = request.tokens


def test_a_turn_whose_template_rewords_the_last_prompts_end_still_resumes():
    for length in range(64, 80):
        scheduler, runner = rig(HYBRID)
        ask(scheduler, runner, DOCUMENT[:length], 40)
        assert ask(scheduler, runner, DOCUMENT[: length - 4] + [7] * 60).cached_tokens >= 48


@pytest.mark.parametrize(("spec", "second"), [(HYBRID, 0), (WINDOWED, 592)])
def test_the_third_question_at_the_latest_reuses_the_document(spec, second):
    scheduler, runner = rig(spec)
    questions = [ask(scheduler, runner, DOCUMENT + [n] * 100) for n in range(4)]
    assert [each.cached_tokens for each in questions] == [0, second, 592, 592]


def test_a_branch_that_was_seen_on_another_replica_is_checkpointed_here():
    scheduler, runner = rig(HYBRID)
    ask(scheduler, runner, DOCUMENT + [1] * 100, seen_blocks=37)
    assert ask(scheduler, runner, DOCUMENT + [2] * 100).cached_tokens == 592


@both_ways
@pytest.mark.parametrize("spec", [HYBRID, WINDOWED])
def test_a_burst_of_questions_prefills_its_document_once(spec, stepper):
    scheduler, runner = rig(spec)
    asked = [make_request(str(n), DOCUMENT + [n] * 50) for n in range(8)]
    requests = run_all(scheduler, runner, *asked, step=stepper())
    assert [each.cached_tokens for each in requests] == [0] + [592] * 7


@both_ways
def test_at_sixteen_windows_a_request_runs_in_under_a_quarter_of_its_full_kv(stepper):
    full = 6 * 16 * WINDOWED.window_blocks
    scheduler, runner = rig(WINDOWED, full // 4 - 1, budget=512)
    ask(scheduler, runner, list(range(16 * 64 - 40)), 40, stepper())
    assert not scheduler.preemptions


def test_passed_windows_are_evicted_before_anything_else():
    scheduler, runner = rig(WINDOWED, 500)
    ask(scheduler, runner, DOCUMENT[:100])
    ask(scheduler, runner, list(range(2000)))  # 750 blocks in all
    assert ask(scheduler, runner, DOCUMENT[:100]).cached_tokens == 96


@both_ways
@pytest.mark.parametrize("at", [89, 96, 97, 101])
def test_a_late_mask_never_advances_a_state_twice(at, stepper):
    class Late(BranchedEcho):
        late = None

        def step(self, chunks):
            results, chunk = super().step(chunks), chunks[0] if chunks else None
            if chunk and chunk.stop == at:
                self.late = None if self.late else Future()
            if chunk and self.late and chunk.stop >= at:
                self.late.done() or self.late.set_result(b"")
                return {chunk.request_id: RequestResult(49, late_mask=self.late)}
            return results

    scheduler = make_scheduler(100, spec=HYBRID)
    ask(scheduler, Late(16, HYBRID), DOCUMENT[:89], 30, stepper())
    assert 0 < scheduler.computed["acme"] - (89 + 29) <= 48


@both_ways
@pytest.mark.parametrize("spec", [HYBRID, KVCacheSpec(2, 1, 1)])
def test_running_out_of_memory_keeps_the_progress_of_a_tenant_that_caches_nothing(spec, stepper):
    class Short(BranchedEcho):
        steps = 0

        def step(self, chunks):
            results, self.steps = super().step(chunks), self.steps + 1
            if self.steps % 20 == 0 and sum(c.stop - c.start for c in chunks) > 1:
                raise MemoryError
            return results

    def in_turn(scheduler, runner):
        try:
            scheduler.commit(plan := scheduler.schedule(), runner.submit(plan).result())
        except MemoryError:
            scheduler.shrink(plan)

    scheduler, runner = (
        make_scheduler(400, spec=spec, shares={"acme": Share(cap=0)}),
        Short(16, spec),
    )
    prompts, advance = [list(range(1400)), [5] * 40], stepper()
    asked = [make_request(str(n), prompt, 40) for n, prompt in enumerate(prompts)]
    requests = run_all(scheduler, runner, *asked, step=in_turn if advance is step else advance)
    assert list(map(output_of, requests)) == [continuation(prompt, 40) for prompt in prompts]
    assert not scheduler.pool.held


@pytest.mark.parametrize("spec", [HYBRID, WINDOWED])
@pytest.mark.parametrize("answer", [1, 10, 20, 30, 40, 90])
def test_a_gateway_credits_a_replica_with_just_what_it_can_resume(spec, answer):
    (scheduler, runner), inflight = rig(spec), InflightTracker("a", 2000, spec=spec)

    def routed(prompt):
        return Request("", "acme", len(prompt), 4, 16, make_request("", prompt).keys)

    def credit(prompt):
        return inflight.candidate(routed(prompt), None, now=0).cached_tokens

    inflight.open(first := routed(DOCUMENT), len(DOCUMENT))
    assert credit(DOCUMENT[:320] + [1] * 50) == 320  # The prefill will checkpoint for it.
    inflight.prefilled(first)
    assert credit(DOCUMENT[:320] + [1] * 50) == 0
    history = ask(scheduler, runner, DOCUMENT, answer).tokens
    inflight.close(first, make_request("", history[:-1]).keys, now=0)
    for prompt in history + [1] * 50, DOCUMENT + [99] * 50:
        assert credit(prompt) == ask(scheduler, runner, prompt).cached_tokens


def test_no_step_ends_inside_an_unsplit_run():
    (scheduler, runner), stops = rig(WINDOWED, budget=32), []
    scheduler.add(make_request("", DOCUMENT[:200], 1, unsplit=((20, 120), (130, 140))))
    while scheduler.requests:
        plan = scheduler.schedule()
        stops += [each.stop for each in plan.scheduled]
        scheduler.commit(plan, runner.submit(plan).result())
    assert stops == [20, 120, 152, 184, 200]
