"""Runs a profile: filters, then scorers, then the picker; and the hooks when a request ends."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cluster.routing.builtin import Cheapest
from cluster.routing.profiles import PluginSpec
from cluster.routing.protocols import (
    Candidate,
    Filter,
    Outcome,
    Picker,
    Request,
    ResponseHook,
    Scorer,
)

logger = logging.getLogger("ray.serve")

Itemized = dict[Candidate, dict[str, float] | None]  # costs by scorer; None if filtered out


class Router:
    def __init__(self, profile: Sequence[PluginSpec]) -> None:
        plugins = [(spec.create(), spec) for spec in profile]
        self._filters = [p for p, _ in plugins if isinstance(p, Filter)]
        self._scorers = [(p, spec) for p, spec in plugins if isinstance(p, Scorer)]
        self._pickers = [p for p, _ in plugins if isinstance(p, Picker)]
        self._pickers.append(Cheapest())  # should those fail
        self._hooks = [p for p, _ in plugins if isinstance(p, ResponseHook)]
        self._failures: Counter[str] = Counter()

    def on_request(self, request: Request, replicas: Sequence[Candidate]) -> Candidate:
        """Choose among `replicas`, of which there is at least one."""
        replicas = self._keep(request, replicas)
        return self._pick(request, replicas, self._score(request, replicas), self._pickers)

    def rehearse(
        self, request: Request, replicas: Sequence[Candidate]
    ) -> tuple[Itemized, Candidate]:
        """What `on_request` would weigh and choose. A copy picks, so that no turn is taken."""
        kept, pickers = self._keep(request, replicas), list(self._pickers)
        with self._skipped_if_broken(copy.deepcopy):
            pickers = copy.deepcopy(pickers)
        columns = self._score(request, kept)
        costs: Itemized = dict.fromkeys(replicas)
        for row, replica in enumerate(kept):
            costs[replica] = {name: column[row] for name, column in columns.items()}
        return costs, self._pick(request, kept, columns, pickers)

    def on_response(self, request: Request, outcome: Outcome) -> None:
        for hook in self._hooks:
            with self._skipped_if_broken(hook):
                hook.on_response(request, outcome)

    def _keep(self, request: Request, replicas: Sequence[Candidate]) -> Sequence[Candidate]:
        for plugin in self._filters:
            with self._skipped_if_broken(plugin):
                kept = set(plugin.keep(request, tuple(replicas)))
                replicas = [replica for replica in replicas if replica in kept] or replicas
        return replicas

    def _score(self, request: Request, replicas: Sequence[Candidate]) -> dict[str, list[float]]:
        """Each scorer's weighted costs."""
        columns: dict[str, list[float]] = {}
        for number, (scorer, spec) in enumerate(self._scorers, 1):
            with self._skipped_if_broken(scorer):
                column = [spec.weight * scorer.cost(request, replica) for replica in replicas]
                if not all(map(math.isfinite, column)):
                    raise ValueError("a cost is not a finite number")
                columns[spec.plugin + f" {number}" * (spec.plugin in columns)] = column
        return columns

    def _pick(
        self,
        request: Request,
        replicas: Sequence[Candidate],
        columns: dict[str, list[float]],
        pickers: Sequence[Picker],
    ) -> Candidate:
        totals = map(sum, zip([0.0] * len(replicas), *columns.values(), strict=True))
        costs = dict(zip(replicas, totals, strict=True))
        for picker in pickers[:-1]:
            with self._skipped_if_broken(picker):
                return replicas[replicas.index(picker.pick(request, dict(costs)))]
        return pickers[-1].pick(request, costs)

    @contextmanager
    def _skipped_if_broken(self, plugin: object) -> Iterator[None]:
        try:
            yield
        except Exception:
            name = type(plugin).__qualname__
            self._failures[name] += 1
            if self._failures[name].bit_count() == 1:  # the 1st, 2nd, 4th, ... time
                logger.exception(
                    "Skipped routing plugin %s (%d times).", name, self._failures[name]
                )


def needs_prefill(
    request: Request, decoder: Candidate, helpers: Sequence[Candidate], threshold: int
) -> bool:
    # Not `cached_tokens`: what is only on its way to the decoder may be coming from a helper.
    missing = request.prompt_tokens - decoder.held_tokens
    return bool(helpers) and missing >= threshold and missing > request.block_size
