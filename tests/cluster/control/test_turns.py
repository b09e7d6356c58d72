import random
from collections import Counter

import pytest

from cluster.control.turns import TURN_SECONDS, UNPLACED_SECONDS, Claim, Turns

NOW = 1000
WAITING = Claim(1, 0, active_at=NOW, waiting=True)


def room_for(devices, **needs):
    return lambda sizes: sum(n * needs.get(pool, 1) for pool, n in sizes.items()) <= devices


def running(idle_for=0, replicas=1, minimum=0):
    return Claim(replicas, minimum, replicas, ready=True, active_at=NOW - idle_for)


def given(before, newcomers, fits):
    """The pools that have replicas, once the newcomers have asked for theirs."""
    turns = Turns()
    turns.allot(before, fits, NOW - 1)
    return {pool: n for pool, n in turns.allot(before | newcomers, fits, NOW).items() if n}


def test_the_pool_that_has_been_idle_longest_gives_way():
    before = {"a": running(5), "b": running(50), "pinned": running(500, minimum=1)}
    assert given(before, {"c": WAITING}, room_for(3)) == {"a": 1, "pinned": 1, "c": 1}


def test_nobody_gives_way_while_there_is_room_or_no_request_waits():
    assert given({"a": running(50)}, {"b": WAITING}, room_for(2)) == {"a": 1, "b": 1}
    assert given({"a": running(50)}, {"b": WAITING._replace(waiting=False)}, room_for(1)) == {
        "a": 1
    }


def test_only_those_give_way_whose_leaving_helps():
    before = {"small": running(90), "large": running(9)}
    assert given(before, {"c": WAITING}, room_for(5, large=4, c=4)) == {"small": 1, "c": 1}
    assert given(before, {"c": WAITING}, room_for(5, large=4, c=6)) == {"small": 1, "large": 1}


def test_an_idle_pool_goes_before_a_busy_one_shrinks():
    before = {"busy": running(replicas=2), "idle": running(9)}
    assert given(before, {"c": WAITING}, room_for(3)) == {"busy": 2, "c": 1}
    assert given(before, {"c": WAITING, "d": WAITING}, room_for(3)) == {"busy": 1, "c": 1, "d": 1}


def test_a_new_minimum_takes_the_device_of_the_idlest():
    before = {"a": running(50), "b": running(5)}
    assert given(before, {"c": Claim(1, 1)}, room_for(2)) == {"b": 1, "c": 1}


def test_a_pool_that_gave_way_needs_a_new_caller_and_then_waits_its_turn():
    turns, fits, claims = Turns(), room_for(1), {"a": running(50)}
    turns.allot(claims, fits, NOW - 1)
    assert turns.allot(claims | {"b": WAITING}, fits, NOW) == {"a": 0, "b": 1}
    assert turns.gave_way == {"a"}
    assert turns.allot(claims | {"b": WAITING}, room_for(2), NOW)["a"] == 0
    turns.allot({"a": Claim(0, 0, current=1), "b": WAITING}, fits, NOW)
    back = WAITING._replace(current=1, active_at=NOW + 1)  # Serve still has its replica.
    assert turns.allot({"a": back, "b": WAITING}, fits, NOW + 1) == {"a": 0, "b": 1}


@pytest.mark.parametrize("minimum", [0, 1])
def test_a_model_that_failed_to_load_is_tried_only_in_room_that_nobody_wants(minimum):
    broken = {"broken": WAITING._replace(minimum=minimum, current=1, failed=True)}
    assert given(broken, {"a": WAITING}, room_for(1)) == {"a": 1}
    assert given({"a": running(50)}, broken, room_for(1)) == {"a": 1}
    assert given({"a": running(replicas=2)}, broken, room_for(2)) == {"a": 2}
    assert given({"a": running()}, broken, room_for(2)) == {"a": 1, "broken": 1}


def test_pools_give_way_one_at_a_time_to_a_replica_that_ray_cannot_place():
    turns, fits = Turns(), room_for(9)
    claims = {"a": running(9), "b": running(50), "c": WAITING._replace(current=1)}
    turns.allot(claims, fits, NOW - 1)
    claims["c"] = claims["c"]._replace(unplaced=True)
    left = []
    for later in 0, 1, UNPLACED_SECONDS:
        turns.allot(claims, fits, NOW + later)
        left.append(turns.gave_way)
    assert left == [{"b"}, set(), {"a"}]


@pytest.mark.parametrize("seed", range(10))
def test_busy_pools_all_get_whole_turns(seed):
    """Every pool always has callers, and a replica takes its time to start."""
    draw = random.Random(seed)
    needs = {pool: draw.choice([1, 1, 2, 4]) for pool in "abcde"}
    starts = {pool: draw.randrange(1, 60) for pool in needs}
    turns, fits = Turns(), room_for(4, **needs)
    held, waited = Counter(), Counter()
    for now in range(1500):
        ready = {pool: held[pool] > starts[pool] for pool in needs}
        claims = {p: Claim(1, 0, min(held[p], 1), ready[p], now, not ready[p]) for p in needs}
        sizes = turns.allot(claims, fits, now)
        assert fits(sizes)
        for pool, size in sizes.items():
            if held[pool] and not size:
                assert held[pool] - starts[pool] >= max(TURN_SECONDS, starts[pool])
            held[pool] = held[pool] + 1 if size else 0
            waited[pool] = 0 if size else waited[pool] + 1
        assert max(waited.values()) <= len(needs) * 125
