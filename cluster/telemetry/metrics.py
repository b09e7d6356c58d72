"""Every Prometheus metric. Ray exports them, each with `ray_` before its name."""

from collections.abc import Callable, Mapping

from ray.serve.metrics import Counter, Gauge, Histogram

from actors.protocol import Reading
from cluster.telemetry.history import History
from cluster.telemetry.log import log_event
from cluster.telemetry.recent import RecentRequests
from cluster.telemetry.summary import Summary

_BOTH = "tenant", "pool"  # A replica doesn't know its model's name, which can change while it runs.
_ALL = *_BOTH, "model"
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"warmfront_{name}", description, labels)  # type: ignore[arg-type]


def _gauge(name: str, description: str, *labels: str) -> Gauge:
    return Gauge(f"warmfront_{name}", description, labels)  # type: ignore[arg-type]


def _seconds(name: str, description: str, *more: str) -> Histogram:
    return Histogram(f"warmfront_{name}_seconds", description, _SECONDS, _ALL + more)  # type: ignore[arg-type]


class Observer:
    """Hears of each request's course, and tells the metrics, the log and the history."""

    def __init__(
        self,
        history: History,
        recent: RecentRequests,
        trace: Callable[[Summary], str] | None = None,
    ) -> None:
        self._history, self._recent, self._trace = history, recent, trace
        self._requests = _counter("requests", "Requests that ended.", *_ALL, "outcome")
        self._tokens = _counter("tokens", "Prompt, cached and completion tokens.", *_ALL, "kind")
        self._limited = _counter(
            "limited", "Requests that a limit refused.", "tenant", "model", "limit"
        )
        self._inputs = _counter("inputs", "Texts that were embedded or scored.", *_ALL)
        self._resumes = _counter("resumes", "Requests that lost a replica.", *_ALL)
        self._whole = _seconds("request", "Time from admission to the end, if all went well.")
        self._phases = _seconds("phase", "Time in each phase that a request went through.", "phase")
        self._routing = _seconds("routing", "Time to choose a replica.")
        self._first_token = _seconds("first_token", "Time from admission to the first token.")
        self._inter_token = _seconds("inter_token", "Time between deltas, over their tokens.")

    def first_token(self, summary: Summary) -> None:
        self._first_token.observe(summary.first_token_seconds or 0, _labels(summary))

    def next_tokens(self, summary: Summary, seconds_each: float) -> None:
        self._inter_token.observe(seconds_each, _labels(summary))

    def ended(self, summary: Summary) -> None:
        summary.trace_id = self._trace(summary) if self._trace else ""
        log_event("request", **(fields := summary.fields()))
        if summary.model:  # A flood that is refused unread would push the others out.
            self._recent.add(fields)
        self._history.add(summary)
        labels = _labels(summary)
        self._requests.inc(1, labels | {"outcome": summary.outcome})
        for kind in "prompt", "cached", "completion":
            _add(self._tokens, getattr(summary, f"{kind}_tokens"), labels | {"kind": kind})
        _add(self._resumes, summary.resumes, labels)
        _add(self._inputs, summary.inputs, labels)
        if summary.limit:
            by = {"tenant": summary.tenant, "model": labels["model"], "limit": summary.limit}
            self._limited.inc(1, by)
        if summary.outcome == "ok":
            self._whole.observe(summary.seconds, labels)
        for phase, seconds in summary.phases().items():
            if seconds and summary.replica:
                self._phases.observe(seconds, labels | {"phase": phase})
        if summary.routing_seconds is not None:
            self._routing.observe(summary.routing_seconds, labels)


class ReplicaMetrics:
    def __init__(self, pool: str) -> None:
        self._pool = {"pool": pool}
        self._by_tenant = (
            _gauge("running", "Requests in the batch.", *_BOTH),
            _gauge("waiting", "Requests in the queue, preempted ones too.", *_BOTH),
            _gauge("tenant_blocks", "Device blocks, held or cached.", *_BOTH),
        )
        self._by_tier = (
            _gauge("blocks_used", "Blocks that hold KV.", "pool", "tier"),
            _gauge("blocks_capacity", "Blocks that fit.", "pool", "tier"),
        )
        self._held = _gauge("blocks_held", "Device blocks that requests are using.", "pool")
        self._hits = _counter("hit_tokens", "Prompt tokens that were found.", *_BOTH, "tier")
        self._pauses = _counter("pauses", "Running requests that were preempted.", *_BOTH)
        self._drafted = _counter("drafted_tokens", "Guessed tokens that were verified.", *_BOTH)
        self._accepted = _counter("accepted_tokens", "Drafted tokens that were right.", *_BOTH)

    def __call__(self, reading: Reading) -> None:
        self._set(self._by_tenant, "tenant", reading.tenants)
        self._set(self._by_tier, "tier", reading.tiers)
        self._held.set(reading.held_blocks, self._pool)
        for (tenant, tier), tokens in reading.hits.items():
            _add(self._hits, tokens, self._pool | {"tenant": tenant, "tier": tier})
        for counter, counts in (
            (self._pauses, reading.preemptions),
            (self._drafted, reading.drafted),
            (self._accepted, reading.accepted),
        ):
            for tenant, count in counts.items():
                _add(counter, count, self._pool | {"tenant": tenant})

    def _set(
        self, gauges: tuple[Gauge, ...], label: str, rows: Mapping[str, tuple[int, ...]]
    ) -> None:
        for name, values in rows.items():
            for gauge, value in zip(gauges, values, strict=True):
                gauge.set(value, self._pool | {label: name})


class SupervisorMetrics:
    def __init__(self) -> None:
        self.redis_up = _gauge("redis_up", "1 while Redis answers.")
        self.redis_writable = _gauge("redis_writable", "1 while Redis takes our writes.")
        self._target = _gauge(
            "replicas_target", "Replicas that a pool should have.", "pool", "model"
        )
        self._ready = _gauge("replicas_ready", "Replicas that are running.", "pool", "model")

    def pool(self, name: str, target: int, ready: int, model: str = "") -> None:
        labels = {"pool": name, "model": model or "none"}
        self._target.set(target, labels)
        self._ready.set(ready, labels)


def _labels(summary: Summary) -> dict[str, str]:
    return {
        "tenant": summary.tenant,
        "pool": summary.pool or "none",
        "model": summary.model or "none",
    }


def _add(counter: Counter, amount: int, labels: dict[str, str]) -> None:
    if amount:  # Ray refuses 0.
        counter.inc(amount, labels)
