"""Decides which drafts a step verifies: those that are likely to be worth their rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate

from actors.engine.drafts import Drafter, RecentOutputs
from actors.engine.pacing import TILE_ROWS
from actors.engine.plan import StepPlan
from actors.engine.request import RequestState

MOST_REQUESTS = 32  # that are searched for a step. With more in it, `auto` drafts nothing.
MOST_ROWS = 64  # of drafts in a step
LEAST_CHANCE = 0.05  # of a token that is drafted
EAGER_CHANCE = 0.25  # the same for `ngram`, which asks nothing else of it
# That drafts must promise. On a GPU they end the steps' overlap, which no step's time shows.
LEAST_GAIN, LEAST_GAIN_OVER_OVERLAP = 1.01, 1.25

# What a row adds to a lone decode's time on a CPU, within the first tile and after it.
TILE_ROW_COST, ROW_COST = 0.03, 0.09
USUAL_WEIGHTS, LEAST_WEIGHT, MOST_WEIGHT = (0.2, 1.0), 0.05, 4.0
LEARNING_RATE, FORGETTING_RATE, LARGEST_ERROR = 0.1, 0.001, 0.25


class StepCosts:
    """How much longer drafts make a step. Its logarithm is a weighted sum of `_terms`.

    The weights are fitted to the ratio of each step's time to that of the one before, in which
    the length of the contexts and the machine's other work cancel out.
    """

    def __init__(self) -> None:
        self._weights = defaultdict[int, list[float]](lambda: list(USUAL_WEIGHTS))
        self._last = 0, 0, 0.0

    def slowdown(self, decodes: int, drafted: int) -> float:
        (first, second), (fixed, rows) = (
            self._weights[decodes.bit_length()],
            _terms(decodes, drafted),
        )
        return math.exp(first * fixed + second * rows)

    def observe(self, decodes: int, drafted: int, seconds: float) -> None:
        (same, before, took), self._last = self._last, (decodes, drafted, seconds)
        if same != decodes or min(took, seconds) <= 0:
            return
        expected = self.slowdown(decodes, drafted) / self.slowdown(decodes, before)
        error = min(max(math.log(seconds / took / expected), -LARGEST_ERROR), LARGEST_ERROR)
        changes = [a - b for a, b in zip(*map(_terms, [same] * 2, (drafted, before)), strict=True)]
        step = LEARNING_RATE * error / (0.05 + sum(change**2 for change in changes))
        weights = self._weights[decodes.bit_length()]
        for n, change in enumerate(changes):
            # It forgets, or a cost that was once too high would never be measured again.
            moved = weights[n] + step * change + FORGETTING_RATE * (USUAL_WEIGHTS[n] - weights[n])
            weights[n] = min(max(moved, LEAST_WEIGHT), MOST_WEIGHT)


def _terms(decodes: int, drafted: int) -> tuple[float, float]:
    """For having any draft, and for its rows. The first is scaled to be learned as fast."""

    def seconds(rows: int) -> float:
        return 1 + TILE_ROW_COST * (min(rows, TILE_ROWS) - 1) + ROW_COST * max(0, rows - TILE_ROWS)

    return 0.1 * bool(drafted), math.log(seconds(decodes + drafted) / seconds(decodes))


class Speculator:
    def __init__(self, mode: str | bool) -> None:
        self.mode, self.recent, self.costs = mode, RecentOutputs(), StepCosts()
        self.drafted, self.accepted = Counter[str](), Counter[str]()  # tokens, by tenant
        self._drafters: dict[RequestState, Drafter] = {}
        self._least_gain = LEAST_GAIN

    def considers(self, plan: StepPlan) -> bool:
        """A prompt's rows already use the arithmetic that decodes leave idle."""
        decodes = len(plan.scheduled)
        if not self.mode or (self.mode == "auto" and decodes > MOST_REQUESTS):
            return False
        return 0 < decodes == plan.tokens - plan.drafted

    def drafts(self, requests: Sequence[RequestState], rows: int) -> list[list[int]]:
        """For each request of a step that it `considers`, in `rows` more rows at the most."""
        tier = min(request.service_tier for request in requests)  # A lower one mustn't slow it.
        offers: list[tuple[float, int, int]] = []
        for place, request in enumerate(requests[:MOST_REQUESTS]):
            if request.service_tier == tier:
                offers += [(chance, place, token) for token, chance in self._offer(request)]
        offers.sort(key=lambda offer: -offer[0])  # stable, so a draft's tokens stay in order
        del offers[min(rows, MOST_ROWS) :]
        drafts: list[list[int]] = [[] for _ in requests]
        for _, place, token in offers[: self._worth(len(requests), [each[0] for each in offers])]:
            drafts[place].append(token)
        return drafts

    def observe(self, plan: StepPlan, seconds: float) -> None:
        if self.mode == "auto" and self.considers(plan):
            self.costs.observe(len(plan.scheduled), plan.drafted, seconds)

    def forget(self, request: RequestState, *, may_cache: bool) -> None:
        self._drafters.pop(request, None)
        if self.mode and may_cache and request.generated:
            self.recent.add(request)

    def _offer(self, request: RequestState) -> list[tuple[int, float]]:
        """Tokens to follow the one that was just planned, and their chances."""
        planned = request.computed + request.in_flight
        # A token that is still in flight is guessed too, though the step is fed the real one.
        if (flying := planned - len(request.tokens)) < 0 or request.encoder_tokens:
            return []
        if flying:
            self._least_gain = LEAST_GAIN_OVER_OVERLAP
        if request not in self._drafters:
            self._drafters[request] = Drafter(request)
        guess, offer = self._drafters[request].guess(self.recent.of(request)), []
        least = LEAST_CHANCE if self.mode == "auto" else EAGER_CHANCE
        for token, chance in zip(*guess, strict=True):
            if chance < least or token in request.stop_ids:  # So only a draw ends a request.
                break
            offer.append((token, chance))
        return offer[flying : request.longest - 1 - len(request.tokens)]

    def _worth(self, decodes: int, chances: Sequence[float]) -> int:
        """How many of these give the most tokens for the step's time."""
        if self.mode != "auto":
            return len(chances)
        gains = [
            (1 + expected / decodes) / self.costs.slowdown(decodes, count)
            for count, expected in enumerate(accumulate(chances), 1)
        ]
        best = max(gains, default=0.0)
        return gains.index(best) + 1 if best >= self._least_gain else 0
