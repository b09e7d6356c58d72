"""One use of the command: probe, run, fit and size; and its plot."""

import math
import secrets
import string
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import httpx
from matplotlib.figure import Figure
from rich.progress import Progress

from actors.protocol import SHARED, owner_of
from cluster.bench.client import Answer, Driver
from cluster.bench.loads import BLOCK, Call
from cluster.bench.simulator import Machine
from cluster.bench.sizing import Figures, Sizer, fitted, machine_of

LONGER = 10  # times the run's length, for which a size must hold
MOST_SIMULATED = 5000  # requests, unless the run itself has more
MOST_SENT = 100_000
LARGER = 8  # times the cache, which is tried too
Report = dict[str, Any]


class BenchError(Exception):
    pass


@dataclass
class Study:
    client: httpx.AsyncClient
    tenant: str
    model: str | None
    progress: Progress

    async def report(
        self, calls: Iterable[Call], scale: int, seconds: float, target: float
    ) -> Report:
        asked = {"model": self.model, "prompt": " ".join(string.printable[:94])}
        sample = await self._ask("/tokenize", asked)  # which also waits for a replica
        name, pool, paced = await self._pool()
        replicas = [each for each in pool["replicas"] if each["role"] != "prefill"]
        settings = {key: each["value"] for key, each in replicas[0]["settings"].items()}
        blocks = settings["kv_blocks"] + sum(
            tier["total"] for tier in replicas[0]["tiers"].values()
        )
        cache_tokens = blocks * settings["block_size"]
        context = min(sample["max_model_len"], (settings["kv_blocks"] - 2) * settings["block_size"])
        given = list(_enough_of(calls, seconds))
        load = [call for call in given if call.length * scale + call.output <= context]
        if not (run := [call for call in load if call.at < seconds]):
            raise BenchError(f"no request of the load fits the context of {context} tokens")

        options: dict[str, object] = {"model": self.model, "cache_salt": secrets.token_hex(8)}
        driver = Driver(self.client, self.tenant, options, sorted({*sample["tokens"]}))
        task = self.progress.add_task("Probing", total=1)
        length = scale * sorted(call.length for call in run)[len(run) * 3 // 4]
        probes = await driver.probe(min(max(length, 6 * BLOCK), context - 2 * BLOCK), len(replicas))
        self.progress.advance(task)
        task = self.progress.add_task("Running", total=len(run))
        results = await driver.run(run, scale, lambda: self.progress.advance(task))
        answered = [
            (call, own) for call, own in zip(run, results, strict=True) if isinstance(own, Answer)
        ]
        failures = Counter(each for each in results if isinstance(each, str))
        if not answered:
            raise BenchError(f"every request failed: {failures.most_common(1)[0][0]}")

        task = self.progress.add_task("Simulating", total=None)
        least = 1 + max(len(call.ids) for call in load)
        sizes = Machine(
            max(least, cache_tokens // (BLOCK * scale)), scale, settings["max_step_tokens"]
        )
        limit = (
            settings["max_step_ms"] / 1000
            if paced and settings["scheduling"] == "fair"
            else math.inf
        )
        machine = machine_of(probes, replace(sizes, max_running=settings["max_running"]), limit)
        sent, answers = map(list, zip(*answered, strict=True))
        machine = fitted(machine, len(replicas), sent, answers)
        brief, lasting = (
            Sizer(machine, each, target, lambda: self.progress.advance(task))
            for each in (run, load)
        )
        need, with_more = lasting.need(machine.blocks), lasting.need(LARGER * machine.blocks)
        with_more = (
            with_more if with_more and (not need or with_more.replicas < need.replicas) else None
        )
        middle = need.replicas if need else len(replicas)
        return {
            "pool": name,
            "replicas": len(replicas),
            "cache_tokens": cache_tokens,
            "block_size": settings["block_size"],
            "not_simulated": ["prefill replicas"] * bool(pool["prefill"]["target"])
            + ["the time to load from lower tiers"] * bool(replicas[0]["tiers"]),
            "target": target,
            "requests": len(run),
            "too_long": sum(call.at < seconds for call in given) - len(run),
            "failures": dict(failures),
            "measured": Figures.of(answers)._asdict(),
            "predicted": [
                {"replicas": n, **brief.predict(n)._asdict(), "lasting_p90": lasting.predict(n).p90}
                for n in sorted({len(replicas), *range(max(1, middle - 2), middle + 3)})
            ],
            "needs": need and need._asdict(),
            "needs_with_more_cache": with_more and with_more._asdict(),
            "first_tokens": [[call.at, answer.first_token] for call, answer in answered],
        }

    async def _pool(self) -> tuple[str, dict[str, Any], bool]:
        """That which serves the tenant, and whether others may use it too."""
        asked = {"model": self.model, "prompt": "a"}
        name = (await self._ask("/v1/cache/explain", asked))["pool"]
        pool = (await self._ask("/admin/status"))["pools"][name]
        if pool["ready"] != pool["target"]:
            raise BenchError(
                f"pool {name} has {pool['ready']} of {pool['target']} replicas; wait for the rest"
            )
        tenants = (await self._ask("/admin/tenants"))["tenants"]
        return name, pool, owner_of(name) == SHARED and len(tenants) > 1

    async def _ask(self, route: str, body: object = None) -> Any:
        response = await self.client.request("POST" if body else "GET", route, json=body)
        return response.raise_for_status().json()


def _enough_of(calls: Iterable[Call], seconds: float) -> Iterator[Call]:
    for number, call in enumerate(calls):
        if call.at >= seconds * (LONGER if number < MOST_SIMULATED else 1):
            return
        if number == MOST_SENT:
            raise BenchError(f"a run has at most {MOST_SENT:,} requests; give fewer --seconds")
        yield call


def plot(report: Report, path: Path) -> None:
    figure = Figure((10, 4), layout="constrained")
    run, sizes = figure.subplots(1, 2, sharey=True)
    run.scatter(*zip(*report["first_tokens"], strict=True), s=8)
    run.set(title="This run", xlabel="sent after (s)", ylabel="first token (s)", yscale="log")
    counts = [row["replicas"] for row in report["predicted"]]
    for field, label in ("p90", "p90 of this run"), ("lasting_p90", "p90 if the load lasts"):
        sizes.plot(counts, [row[field] for row in report["predicted"]], "o-", label=label)
    sizes.plot(report["replicas"], report["measured"]["p90"], "k*", label="measured p90")
    sizes.set(title="Predicted", xlabel="replicas", xticks=counts)
    for panel in run, sizes:
        panel.axhline(report["target"], color="gray", linestyle="--", label="target")
    sizes.legend()
    figure.savefig(path)
