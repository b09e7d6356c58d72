"""Kills and freezes parts of a cluster under traffic. The status is 1 if it broke a promise."""

import argparse
import asyncio
import contextlib
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from benchmarks.chaos.rig import Rig, wait_for
from benchmarks.chaos.traffic import TENANTS, Ended, Traffic
from benchmarks.tiny import WHOLE_VOCABULARY, save_model

FAULTS = (
    Rig.kill_replica,
    Rig.kill_engine,
    Rig.cut_links,
    Rig.freeze_link,
    Rig.kill_gateway,
    Rig.kill_supervisor,
    Rig.kill_node,
    Rig.freeze_redis,
    Rig.restart_redis,
    Rig.empty_redis,
)
CLIENTS = "plain", "stream", "stream", "job", "job"
SETTLE_SECONDS = 60
# The faults that excuse an outcome, if they struck while the request was open.
EXCUSES = {
    "cut off": {"kill_gateway", "kill_node"},
    "refused": {"freeze_redis", "restart_redis", "empty_redis"},
    "lost": {"empty_redis"},
}
# A request is retried once, so one that is slow enough to meet two of these may fail.
LOSSES = {"kill_replica", "kill_engine", "cut_links", "freeze_link", "kill_node"}


class Struck(NamedTuple):
    fault: str
    at: float
    until: float


def strike(rig: Rig, rng: random.Random, seconds: float) -> list[Struck]:
    """Every fault once, and then more until the time is up. Each finds the cluster whole."""
    struck: list[Struck] = []
    stop, faults = time.monotonic() + seconds, rng.sample(FAULTS, len(FAULTS))
    while len(struck) < len(FAULTS) or time.monotonic() < stop:
        time.sleep(rng.uniform(1, 3))
        faults = faults or rng.sample(FAULTS, len(FAULTS))
        fault, at = faults.pop(), time.monotonic()
        fault(rig)
        done = time.monotonic()
        rig.wait_until_whole()
        whole = time.monotonic()
        struck.append(Struck(fault.__name__, at, whole if "redis" in fault.__name__ else done))
        print(f"{fault.__name__}: whole again after {whole - at:.0f} s", flush=True)
    return struck


def unexcused(ended: Ended, struck: list[Struck]) -> str | None:
    during = [s.fault for s in struck if ended.began <= s.until and s.at <= ended.at]
    if ended.outcome == "right" or EXCUSES.get(ended.outcome, set()).intersection(during):
        return None
    if "2 replicas were lost" in ended.outcome and sum(f in LOSSES for f in during) > 1:
        return None
    last = [s for s in struck if s.at <= ended.at][-1:]
    when = "".join(f", sent {ended.began - s.at:+.1f} s from {s.fault}" for s in last)
    return f"{ended.kind}: {ended.outcome}{when}"


def leftovers(rig: Rig) -> list[str]:
    replicas, listed = rig.replicas(), Counter[str]()
    counts = {key: sum(r[key] for r in replicas) for key in ("running", "waiting", "routed")}
    counts["held blocks"] = sum(r["blocks"]["held"] for r in replicas)
    leases = rig.redis.scan_iter("*:running:*")
    counts["reservations"] = sum(rig.redis.zcount(name, time.time(), "+inf") for name in leases)
    for name in rig.redis.scan_iter("*:directory:*"):
        listed[name.decode().rpartition(":")[2]] += rig.redis.hlen(name)
    cached = Counter({r["id"]: r["blocks"]["cached"] for r in replicas})
    found = [f"{count} {name} left" for name, count in counts.items() if count]
    return found + [f"the directory has {listed}, the replicas {cached}"] * (listed != cached)


async def run(rig: Rig, seed: int, seconds: float) -> list[str]:
    traffic = Traffic(rig.url, random.Random(seed))
    await traffic.learn_answers()
    clients = asyncio.gather(*map(traffic.client, CLIENTS))
    try:
        struck = await asyncio.to_thread(strike, rig, random.Random(seed), seconds)
    finally:
        traffic.stopping = True
        await clients
    for (kind, outcome), count in sorted(
        Counter((e.kind, e.outcome) for e in traffic.ended).items()
    ):
        print(f"{count:6} {kind}: {outcome}")
    print(f"{rig.resumes():6} went on after losing a replica")
    left = ["it never answered"]

    def settled() -> bool:
        """Each look reaches one gateway, which hears of the others' load a moment late."""
        left[:] = next(filter(None, (leftovers(rig) for _ in range(8))), [])
        return not left

    with contextlib.suppress(TimeoutError):
        wait_for(settled, "it to settle", SETTLE_SECONDS)
    return [*filter(None, (unexcused(ended, struck) for ended in traffic.ended)), *left]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="0: each fault once")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos"))
    print(f"The logs are in {folder}, and stay there if something goes wrong.", flush=True)
    save_model(model := folder / "model", WHOLE_VOCABULARY)
    with contextlib.closing(Rig(folder, random.Random(args.seed))) as rig:
        rig.start(model=str(model), tenants=TENANTS, engine={"kv_blocks": 200})
        broken = asyncio.run(run(rig, args.seed, 60 * args.minutes))
    if broken:
        sys.exit("\n".join(broken))
    shutil.rmtree(folder)
    print("Every promise held.")


if __name__ == "__main__":
    main()
