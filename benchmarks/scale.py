"""Routing rules side by side on simulated replicas near saturation."""

import argparse
import gc
from pathlib import Path

from benchmarks import loads, peers
from benchmarks.figures import REUSE, figures_of, record
from benchmarks.harness import Samples, report
from benchmarks.simulator import Machine, Simulator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--blocks", type=int, default=Machine.blocks, help="of 512 tokens, each")
    parser.add_argument("--requests", type=int, default=12_031, help="in each copy of a load")
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--utilization", type=float, default=0.9, help="if nothing were cached")
    parser.add_argument("--loads", nargs="+", choices=loads.NAMES, default=["trace"])
    parser.add_argument("--profiles", nargs="+", default=peers.NAMES)
    args, results = parser.parse_args(), dict[str, Samples]()
    gc.set_threshold(100_000)  # Millions of small objects live long, and few are in cycles.
    for name in args.loads:
        load = loads.copied(loads.load_of(name, args.trace, args.requests), args.copies)
        for profile in args.profiles:
            simulator = Simulator(
                profile, args.replicas, Machine(args.blocks), learns=profile == "warmest"
            )
            record(results, name, profile, figures_of(simulator.run_open(load, args.utilization)))
        pooled = loads.pooled_reuse(load, args.replicas * args.blocks)
        record(results, name, "pooled LRU", {REUSE: pooled})
    report(f"scale-{args.replicas}", results, **vars(args) | {"trace": args.trace.name})


if __name__ == "__main__":
    main()
