import pytest

from benchmarks import loads
from benchmarks.figures import MEAN, REUSE, figures_of
from benchmarks.loads import Call
from benchmarks.simulator import Machine, Simulator

CHAT = loads.chat(150)


def simulate(profile):
    return figures_of(Simulator(profile, 4, Machine(200)).run_open(CHAT, 0.9))


def test_a_first_token_takes_what_the_cost_model_says_of_the_uncached_tokens():
    machine, call = Machine(), Call(0, [1, 2, 3], 40, 1)
    cold, warm = Simulator("warmest", 2, machine).run_closed([call, call], clients=1)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 32)
    assert cold.first_token == pytest.approx(machine.step_seconds + machine.prefill_seconds(0, 40))
    assert warm.first_token == pytest.approx(machine.step_seconds + machine.prefill_seconds(32, 40))


def test_one_replica_that_never_evicts_reuses_what_the_pooled_cache_does():
    answers = Simulator("warmest", 1, Machine(2000)).run_closed(CHAT, clients=1)
    assert figures_of(answers)[REUSE] == pytest.approx(loads.pooled_reuse(CHAT, 2000))


def test_a_cache_too_small_for_the_requests_in_flight_still_answers_them_all():
    assert len(Simulator("warmest", 1, Machine(50)).run_closed(CHAT, clients=8)) == len(CHAT)


@pytest.mark.parametrize("profile", ["warmest", "llm-d", "sglang"])
def test_a_rule_that_knows_the_caches_beats_round_robin(profile):
    ours, blind = simulate(profile), simulate("round_robin")
    assert ours[REUSE] > 1.5 * blind[REUSE]
    assert ours[MEAN] < blind[MEAN]


def test_a_rule_that_draws_at_random_repeats_exactly():
    assert simulate("two_choices") == simulate("two_choices")


def test_copies_share_no_blocks():
    twice = loads.copied(CHAT, 2)
    assert len(twice) == 2 * len(CHAT)
    assert loads.pooled_reuse(twice, 10**6) == pytest.approx(loads.pooled_reuse(CHAT, 10**6))


def test_thinning_keeps_whole_conversations():
    kept = loads.thinned(CHAT, 40)
    conversations = {call.ids[1] for call in kept}
    assert 30 < len(kept) <= 40
    assert kept == [call for call in CHAT if call.ids[1] in conversations]
