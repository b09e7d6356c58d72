from concurrent.futures import Future

from actors.timing import PHASES
from tests.fakes import PagedEcho, make_request, make_scheduler, step


def test_each_second_of_a_request_is_in_one_phase_and_the_gateway_hears_of_each_change():
    now, model, loaded, heard = [0], PagedEcho(), Future(), []
    scheduler = make_scheduler(budget=16, clock=lambda: now[0])
    scheduler.fetch = lambda _: None if loaded.done() else loaded
    request = scheduler.add(make_request("a", range(32), 99))

    def run(steps):
        for _ in range(steps):
            plan = scheduler.schedule()
            now[0] += 1
            heard.extend(scheduler.commit(plan, model.submit(plan).result()))

    now[0] += 7
    run(5)
    loaded.set_result(None)
    run(2 + 4)
    scheduler.restart(request)
    now[0] += 10
    run(1 + 2)
    scheduler.abort("a")
    timings = [each.timing for each in heard + step(scheduler, model) if each.timing]
    assert [PHASES[each.phase] for each in timings] == ["decode", "preempted", "decode", "decode"]
    spent = dict(zip(PHASES, timings[-1].seconds, strict=True))
    assert spent == {"queue": 7, "loading": 5, "prefill": 2, "preempted": 11, "decode": 6}
