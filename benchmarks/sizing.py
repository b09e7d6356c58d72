"""What `warmfront bench` predicts for another size, beside a real run at that size."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import httpx

from benchmarks.cluster import started_cluster
from benchmarks.harness import RESULTS, report
from benchmarks.standin_http import simulated_cluster

SIZES = 1, 2  # replicas of one thread


def bench(url: str, replicas: int, options: list[str]) -> Any:
    httpx.patch(f"{url}/admin/pools/shared", json={"replicas": replicas}).raise_for_status()
    while httpx.get(f"{url}/ready?pools=all").is_error:
        time.sleep(1)
    command = [str(Path(sys.executable).with_name("warmfront")), "bench", "--url", url, "--json"]
    plot = "--plot", str(RESULTS / f"sizing-{replicas}.png")
    return json.loads(subprocess.check_output([*command, *plot, *options]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `bench`.")
    parser.add_argument("--standin", action="store_true", help="give each a simulated H100")
    args, options = parser.parse_known_args()
    RESULTS.mkdir(exist_ok=True)
    start = simulated_cluster if args.standin else started_cluster
    with start(shared={"replicas": SIZES[0]}, engine={"threads": 1}) as (url, _):
        runs = {size: bench(url, size, options) for size in SIZES}
    results = {}
    for size, other in zip(SIZES, reversed(SIZES), strict=True):
        (predicted,) = (row for row in runs[other]["predicted"] if row["replicas"] == size)
        for share in "p50", "p90":
            sides = {"predicted": [predicted[share]], "real": [runs[size]["measured"][share]]}
            results[f"{share} first token on {size}, from a run on {other} (s)"] = sides
    report("sizing", results, simulated=args.standin, options=options)


if __name__ == "__main__":
    main()
