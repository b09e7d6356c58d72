"""One tenant sends the costliest request of each kind. What does another feel, and what is used?"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import httpx
import psutil

from benchmarks.cluster import started_cluster
from benchmarks.costly import CHAT, WORKFLOWS, Case, cases
from benchmarks.harness import Samples, save
from benchmarks.tiny import WHOLE_VOCABULARY, save_model

SMALL = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
SPARE_BYTES, BODY_FACTOR = 200e6, 10


def tenant_client(url: str, tenant: str) -> httpx.Client:
    headers = {"x-tenant": tenant, "content-type": "application/json"}
    return httpx.Client(base_url=url, headers=headers, timeout=600)


def small_requests(client: httpx.Client) -> Iterator[float]:
    """The seconds that each takes."""
    for body in cycle([SMALL, SMALL | {"response_format": {"type": "json_object"}}]):
        began = time.perf_counter()
        client.post(CHAT, json=body).raise_for_status()
        yield time.perf_counter() - began
        time.sleep(0.05)


def resident(root: psutil.Process, settled: set[psutil.Process]) -> int:
    """Of a fork, only the pages that it doesn't share with its parent."""
    total = 0
    for each in settled:
        with contextlib.suppress(psutil.Error):
            total += each.memory_info().rss
    for each in {*root.children(recursive=True)} - settled:
        with contextlib.suppress(psutil.Error):
            total += each.memory_full_info().uss
    return total


def run(case: Case, url: str, root: psutil.Process, settled: set[psutil.Process]) -> Samples:
    def busy() -> bool:
        return not all(each.done() for each in sending)

    def peak() -> int:
        most = before
        while busy():
            most = max(most, resident(root, settled))
            time.sleep(0.1)
        return most

    before, began = resident(root, settled), time.perf_counter()
    with (
        tenant_client(url, "heavy") as heavy,
        tenant_client(url, "quiet") as quiet,
        ThreadPoolExecutor(len(case.bodies) + 1) as threads,
    ):
        sending: list[Future[int]] = [threads.submit(case.send, heavy, b) for b in case.bodies]
        watching, small = threads.submit(peak), small_requests(quiet)
        waits = [next(small)]
        while busy():
            waits.append(next(small))
    grown, allowed = (
        watching.result() - before,
        SPARE_BYTES + BODY_FACTOR * sum(map(len, case.bodies)),
    )
    print(
        f"{case.name:50} {sending[0].result()} {time.perf_counter() - began:5.1f} s   slowest "
        f"{max(waits):.2f} s   grew {grown / 1e6:4.0f} of {allowed / 1e6:.0f} MB",
        flush=True,
    )
    return {"slowest small request (s)": [max(waits)], "share of allowed memory": [grown / allowed]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="words in the names of the cases to run")
    only, results = parser.parse_args().only or [""], dict[str, Samples]()
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model), WHOLE_VOCABULARY)
        with started_cluster(
            model=model,
            chat_template="chatml-tools.jinja",
            engine={"kv_blocks": 2048},
            shared={"replicas": 1},
            tenants={"heavy": {}, "quiet": {}},
            workflows=WORKFLOWS,
        ) as (url, pid):
            with tenant_client(url, "quiet") as quiet:
                alone = [
                    seconds for _, seconds in zip(range(60), small_requests(quiet), strict=False)
                ]
            print(f"Alone: at most {max(alone[2:]):.2f} s, and at first {max(alone[:2]):.2f} s")
            root = psutil.Process(pid)
            settled = {root, *root.children(recursive=True)}
            for number, case in enumerate(cases()):
                if any(word in case.name for word in only):
                    for figure, values in run(case, url, root, settled).items():
                        results.setdefault(figure, {})[f"{number} {case.name}"] = values
    for figure, samples in results.items():
        print(f"At most, the {figure} is {max(max(samples.values())):.2f}.")
    save("isolation", results)


if __name__ == "__main__":
    main()
