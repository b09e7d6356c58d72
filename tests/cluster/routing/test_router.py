from collections import Counter
from itertools import count

import pytest

from cache.keys import block_keys
from cache.tiers import Match
from cluster.config import RoutingConfig
from cluster.errors import RequestError
from cluster.routing import Candidate, Outcome, Request
from cluster.routing.anchors import anchors_of
from cluster.routing.inflight import InflightTracker
from cluster.routing.router import Router

_ids = count()
OUTCOME = Outcome("a", "stop", 0, 1, 0.1, 0.2)


def request_for(tokens, **more):
    return Request(str(next(_ids)), "acme", len(tokens), 8, 16, block_keys(b"", tokens, 16), **more)


def router_for(profile):
    return Router(RoutingConfig.parse({"profile": profile}).profile)


def pick(profile, *replicas, length=1000):
    return router_for(profile).on_request(request_for(range(length)), replicas).id


class Gateway:
    """A router and its ledgers, with no directory."""

    def __init__(self, replicas, profile="warmest"):
        self.router = router_for(profile)
        self.ledgers = {name: InflightTracker(name, 1000) for name in replicas}

    def send(self, tokens, finish=False, **more):
        request = request_for(tokens, **more)
        candidates = [inflight.candidate(request, None, 0) for inflight in self.ledgers.values()]
        choice = self.router.on_request(request, candidates)
        self.ledgers[choice.id].open(request, len(tokens) - choice.cached_tokens)
        if finish:
            self.ledgers[choice.id].close(request, request.keys, 0)
        return choice.id


class Named:
    def __init__(self, name):
        self.name = name

    def cost(self, request, replica):
        return replica.id != self.name


class Broken:
    def keep(self, *_):
        raise RuntimeError("oops")

    cost = pick = on_response = keep


class Wrong:
    def keep(self, request, replicas):
        return []

    def cost(self, request, replica):
        return float("nan")

    def pick(self, request, costs):
        return Candidate("stranger")


@pytest.mark.parametrize(
    ("profile", "warm", "expected"),
    [
        ("warmest", Candidate("warm", 992, queued_tokens=3000, requests=3), "warm"),
        ("warmest", Candidate("warm", 992, queued_tokens=5000, requests=3), "cold"),
        ("warmest", Candidate("warm", 992, requests=30), "cold"),
        ("least_loaded", Candidate("warm", 992, requests=1), "cold"),
    ],
)
def test_warmth_is_weighed_against_load(profile, warm, expected):
    assert pick(profile, warm, Candidate("cold")) == expected


def test_round_robin_ignores_warmth():
    gateway = Gateway("abc", "round_robin")
    assert [gateway.send(range(500)) for _ in range(6)] == list("abcabc")


@pytest.mark.parametrize("length", [20, 500])
def test_a_templates_common_head_does_not_decide(length):
    gateway = Gateway("ab")
    chats = [[*range(24), *[n] * length] for n in range(100, 108)]
    homes = [gateway.send(chat, finish=True) for chat in chats]
    assert homes == list("abababab")


def test_a_popular_system_prompt_spreads_over_the_replicas():
    gateway = Gateway("abcd")
    shares = Counter(gateway.send([*range(4000), n, n]) for n in range(200))
    assert max(shares.values()) <= 80


def test_a_small_burst_on_one_document_stays_together():
    gateway = Gateway("abcd")
    assert len({gateway.send([*range(1000), n]) for n in range(8)}) == 1


def test_the_directory_overrules_old_placements_and_they_stand_in_for_it():
    inflight, request = InflightTracker("a", total_blocks=4), request_for(range(100))
    inflight.open(request, 100)
    nothing = Match(0, 0, 0)
    assert inflight.candidate(request, nothing, now=50) == Candidate("a", 96, 100, 1, 96)
    inflight.close(request, request.keys, now=50)
    assert inflight.candidate(request, nothing, now=50.1) == Candidate("a", 64)
    listed = inflight.candidate(request, Match(3, 2, 1), now=60)
    assert listed == Candidate("a", 48, host_tokens=16, disk_tokens=16)
    assert inflight.candidate(request, None, now=60).cached_tokens == 64


def test_a_warm_prompt_stays_behind_a_long_one_that_it_can_pass():
    inflight, long = InflightTracker("warm", total_blocks=1000), request_for(range(5000, 13_000))
    request, listed = request_for(range(1000)), Match(62, 62, 62)
    inflight.open(long, 8000)
    warm = inflight.candidate(request, listed, now=0)
    assert (warm.queued_tokens, warm.passable_tokens) == (8000, 8000 - 512)
    assert pick("warmest", warm, Candidate("cold")) == "warm"
    inflight.prefilled(long)
    assert inflight.candidate(request, listed, now=0).passable_tokens == 0


def test_a_users_plugin_loads_by_import_path_with_its_weight_and_options():
    replicas = Candidate("a"), Candidate("b", requests=5)
    plugin = {"plugin": f"{__name__}:Named", "options": {"name": "b"}}
    assert pick(["in_flight", plugin], *replicas) == "a"
    assert pick(["in_flight", plugin | {"weight": 6}], *replicas) == "b"


@pytest.mark.parametrize("plugin", ["Broken", "Wrong"])
def test_a_faulty_plugin_is_logged_and_skipped(plugin, serve_log):
    router = router_for([f"{__name__}:{plugin}", "in_flight", "log"])
    request = request_for(range(20))
    assert router.on_request(request, [Candidate("a", requests=1), Candidate("b")]).id == "b"
    router.on_response(request, OUTCOME)
    assert f"Skipped routing plugin {plugin}" in serve_log.text
    assert str(OUTCOME) in serve_log.text


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ("warmst", "did you mean 'warmest'"),
        (["overlaod"], "did you mean 'overload'"),
        (["no.such:Plugin"], "can't load 'no.such:Plugin'"),
        (["builtins:dict"], "has none of keep"),
        ([{"plugin": "overload", "weight": 2}], "takes no weight"),
        ([{"plugin": "overload", "options": {"speed": 2}}], "speed"),
        (["cheapest", "in_turn"], "one picker"),
    ],
)
def test_a_bad_profile_is_refused(profile, message):
    with pytest.raises(RequestError, match=message):
        router_for(profile)


def test_a_faster_tier_wins_and_any_tier_beats_computing():
    disk, host = Candidate("disk", 992, disk_tokens=992), Candidate("host", 992, host_tokens=992)
    assert (pick("warmest", disk, host), pick("warmest", Candidate("cold"), disk)) == (
        "host",
        "disk",
    )


def test_a_cache_key_keeps_cold_prompts_together_on_every_gateway_and_yields_to_load():
    def homes(key, count, finish):
        return {Gateway("abcd").send([n] * 500, finish, affinity=key) for n in range(count)}

    assert all(len(homes(f"user {n}", 5, finish=True)) == 1 for n in range(8))
    assert len(set.union(*(homes(f"user {n}", 1, finish=True) for n in range(40)))) == 4
    gateway = Gateway("abcd")
    assert len({gateway.send([n] * 500, affinity="user") for n in range(8)}) == 4


def test_with_chunk_reuse_a_trimmed_chat_goes_back_to_its_replica():
    gateway, chat = Gateway("abc"), list(range(1000))
    homes = {
        gateway.send(tokens, finish=True, anchors=anchors_of(bytes(16), tokens))
        for tokens in (chat, chat[:20] + chat[301:], chat[:20] + chat[555:])
    }
    assert len(homes) == 1


def test_a_near_tie_goes_to_the_replica_that_other_gateways_have_loaded_less():
    assert pick("warmest", Candidate("busy", requests=1), Candidate("idle"), length=3000) == "idle"
