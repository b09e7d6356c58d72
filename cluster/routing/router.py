"""Runs a profile: filters, then scorers, then the picker; and the hooks when a request ends."""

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


class Router:
    def __init__(self, profile: Sequence[PluginSpec]) -> None:
        plugins = [(spec.create(), spec.weight) for spec in profile]
        self._filters = [p for p, _ in plugins if isinstance(p, Filter)]
        self._scorers = [(p, weight) for p, weight in plugins if isinstance(p, Scorer)]
        self._pickers = [p for p, _ in plugins if isinstance(p, Picker)]
        self._hooks = [p for p, _ in plugins if isinstance(p, ResponseHook)]
        self._fallback = Cheapest()
        self._failures: Counter[str] = Counter()

    def on_request(self, request: Request, replicas: Sequence[Candidate]) -> Candidate:
        """Choose among `replicas`, of which there is at least one."""
        for plugin in self._filters:
            with self._skipped_if_broken(plugin):
                kept = set(plugin.keep(request, tuple(replicas)))
                replicas = [replica for replica in replicas if replica in kept] or replicas
        totals = [0.0] * len(replicas)
        for scorer, weight in self._scorers:
            with self._skipped_if_broken(scorer):
                pairs = zip(replicas, totals, strict=True)
                summed = [total + weight * scorer.cost(request, r) for r, total in pairs]
                if not all(map(math.isfinite, summed)):
                    raise ValueError("a cost is not a finite number")
                totals = summed
        costs = dict(zip(replicas, totals, strict=True))
        for picker in self._pickers:
            with self._skipped_if_broken(picker):
                return replicas[replicas.index(picker.pick(request, dict(costs)))]
        return self._fallback.pick(request, costs)

    def on_response(self, request: Request, outcome: Outcome) -> None:
        for hook in self._hooks:
            with self._skipped_if_broken(hook):
                hook.on_response(request, outcome)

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
