import random
from itertools import count

from benchmarks.figures import REUSE, figures_of
from benchmarks.loads import BLOCK, Call, pooled_reuse
from benchmarks.simulator import Machine, Simulator
from cluster.routing.returns import Returns


def mixed_load(seed=0):
    """Short chats go on for five turns, a minute apart. Long documents never come back."""
    rng, fresh, calls = random.Random(seed), count(), []
    for second in range(0, 3000, 10):
        document = [next(fresh) for _ in range(20)]
        calls.append(Call(second + 0.5, document, len(document) * BLOCK, 1))
        history = []
        for turn in range(5 * (second % 30 == 0)):
            history = [*history, next(fresh), next(fresh), next(fresh)]
            at = second + 60 * turn + rng.random()
            calls.append(Call(at, history, len(history) * BLOCK, 1))
    return sorted(calls)


def observe_all(returns, load, capacity):
    keys = [[id.to_bytes(16) for id in call.ids] for call in load]
    return [returns.observe(str(n), keys[n], 0, capacity, c.at) for n, c in enumerate(load)]


def test_prompts_that_never_come_back_go_first():
    load = mixed_load()
    sooner = observe_all(Returns(), load, capacity=120)
    late = list(zip(load, sooner, strict=True))[-200:]
    documents = [seconds for call, seconds in late if len(call.ids) == 20]
    chats = [seconds for call, seconds in late if len(call.ids) == 3]
    assert min(documents) > 60 + max(chats)


def test_nothing_goes_sooner_while_everything_fits():
    assert not any(observe_all(Returns(), mixed_load(), capacity=10**6))


def test_another_choice_of_one_request_is_not_its_next_turn():
    load, once, twice = mixed_load(), Returns(), Returns()
    for number, call in enumerate(load):
        asked = str(number), [id.to_bytes(16) for id in call.ids], 0, 120, call.at
        assert once.observe(*asked) == twice.observe(*asked) == twice.observe(*asked)


def test_a_cache_that_is_told_so_reuses_more_than_a_pooled_lru():
    load = mixed_load()
    learned, plain = (
        figures_of(Simulator("warmest", 1, Machine(120), learns=on).run_open(load, 0.05))[REUSE]
        for on in (True, False)
    )
    assert learned > 1.2 * max(plain, pooled_reuse(load, 120))
