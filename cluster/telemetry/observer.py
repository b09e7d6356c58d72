"""Hears of each request's course, and tells the log, the metrics and the history."""

from cluster.telemetry.history import History
from cluster.telemetry.log import log_event
from cluster.telemetry.metrics import GatewayMetrics
from cluster.telemetry.summary import Summary


class Observer(GatewayMetrics):
    def __init__(self, history: History) -> None:
        super().__init__()
        self._history = history

    def ended(self, summary: Summary) -> None:
        super().ended(summary)
        self._history.add(summary)
        fields = {k: round(v, 4) if isinstance(v, float) else v for k, v in vars(summary).items()}
        log_event("request", **fields)
