"""Other systems' routing rules, with their default settings, as ordinary profiles.

All of them see the directory's exact matches, which is more than some have at home.
"""

import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cluster.routing import Candidate, Outcome, Request

NAMES = "warmest", "llm-d", "sglang", "two_choices", "round_robin"


def profile_of(name: str, cache_tokens: int) -> str | list[Any]:
    """A value for `routing.profile`, where each replica's cache holds `cache_tokens`."""
    peers: dict[str, list[Any]] = {
        "llm-d": [{"plugin": f"{__name__}:Weighted", "options": {"cache_tokens": cache_tokens}}],
        "sglang": [f"{__name__}:Threshold"],
        "two_choices": [f"{__name__}:TwoChoices"],
    }
    return peers.get(name, name)


@dataclass
class _Seeded:
    _random: random.Random = field(default_factory=lambda: random.Random(0), init=False)

    def _shuffled(self, costs: Mapping[Candidate, float]) -> list[Candidate]:
        """So that ties fall at random."""
        return self._random.sample(list(costs), len(costs))


class TwoChoices(_Seeded):
    """Ray Serve's: the less loaded of two replicas drawn at random."""

    def pick(self, request: Request, costs: Mapping[Candidate, float]) -> Candidate:
        return min(self._shuffled(costs)[:2], key=lambda replica: replica.requests)


@dataclass
class Threshold(_Seeded):
    """SGLang's: the longest match, unless it is short or the load is skewed.

    Otherwise the fewest requests. For a short match SGLang documents the smallest prefix tree,
    which says nothing once every cache is full.
    """

    cache_threshold: float = 0.3
    balance_abs_threshold: int = 64
    balance_rel_threshold: float = 1.5

    def pick(self, request: Request, costs: Mapping[Candidate, float]) -> Candidate:
        replicas = self._shuffled(costs)
        idlest = min(replicas, key=lambda replica: replica.requests)
        warmest = max(replicas, key=lambda replica: replica.cached_tokens)
        least, most = idlest.requests, max(replica.requests for replica in replicas)
        skewed = most > max(least + self.balance_abs_threshold, least * self.balance_rel_threshold)
        matches = warmest.cached_tokens > self.cache_threshold * request.prompt_tokens
        return warmest if matches and not skewed else idlest


@dataclass
class Weighted(_Seeded):
    """llm-d's: 3 x the share that matches + 2 x a short queue + 2 x the share of cache not in use.

    llm-d reads the last two from the engines. Here a queue is its tokens still to prefill, which
    says more than llm-d's count of waiting requests, and the cache in use is the prompts in flight.
    """

    cache_tokens: int
    _held: Counter[str] = field(default_factory=Counter, init=False)

    def pick(self, request: Request, costs: Mapping[Candidate, float]) -> Candidate:
        queues = [replica.queued_tokens for replica in costs]
        longest, span = max(queues), max(queues) - min(queues) or 1

        def score(replica: Candidate) -> float:
            prefix = replica.cached_tokens / request.prompt_tokens
            queue = (longest - replica.queued_tokens) / span
            unused = max(0, 1 - self._held[replica.id] / self.cache_tokens)
            return 3 * prefix + 2 * queue + 2 * unused

        choice = max(self._shuffled(costs), key=score)
        self._held[choice.id] += request.prompt_tokens
        return choice

    def on_response(self, request: Request, outcome: Outcome) -> None:
        self._held[outcome.replica] -= request.prompt_tokens
