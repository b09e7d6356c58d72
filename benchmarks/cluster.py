"""Starts a cluster for a benchmark, and sends it timed requests."""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import yaml

START_SECONDS = 300
ROOT = Path(__file__).parents[1]


class Answer(NamedTuple):
    first_token: float  # seconds after it was sent
    gaps: list[float]  # seconds between its chunks
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


def free_port() -> int:
    """One that neither Ray nor the system hands out, so that it is still free after Ray's start."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_768)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def write_config(folder: Path, port: int, *, proxy: bool = False, **args: Any) -> Path:
    application = {"name": "warmfront", "import_path": "cluster.app:build", "args": args}
    http = {"host": "127.0.0.1", "port": port}
    config: dict[str, Any] = {"http_options": http, "applications": [application]}
    config |= {} if proxy else {"proxy_location": "Disabled"}
    (folder / "app.yaml").write_text(yaml.safe_dump(config))
    return folder / "app.yaml"


@contextlib.contextmanager
def running_cluster(**args: Any) -> Iterator[str]:
    """A Warmfront with these settings, on a free port of this machine. Yields its URL."""
    with started_cluster(**args) as (url, _):
        yield url


@contextlib.contextmanager
def started_cluster(
    code: Path | None = None, *, proxy: bool = False, **args: Any
) -> Iterator[tuple[str, int]]:
    """Also yields the command's pid. What is in the folder `code` is imported before anything."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        write_config(Path(folder), port, proxy=proxy, **args)
        command = [str(Path(sys.executable).with_name("warmfront")), "serve", "app.yaml"]
        command.append("--no-ray-dashboard")
        # It starts in another folder, and may import a benchmark's plugins.
        paths = code, ROOT, os.environ.get("PYTHONPATH")
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while "is ready at" not in (printed := Path(log.name).read_text()):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the cluster didn't start:\n{printed}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", process.pid
        finally:
            process.terminate()
            process.wait()


def client_of(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=600, limits=httpx.Limits(max_connections=None))


async def complete(
    client: httpx.AsyncClient,
    prompt: str | list[int],
    max_tokens: int,
    tenant: str = "default",
    **more: object,
) -> Answer:
    body: dict[str, object] = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    body.update(ignore_eos=True, stream=True, stream_options={"include_usage": True}, **more)
    began, moments, last = time.perf_counter(), [], ""
    headers = {"x-tenant": tenant}
    async with client.stream("POST", "/v1/completions", json=body, headers=headers) as response:
        async for line in response.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                moments.append(time.perf_counter())
                last = line
    usage = json.loads(last.removeprefix("data: "))["usage"]
    return Answer(
        moments[0] - began,
        [after - before for before, after in pairwise(moments[:-1])],
        usage["prompt_tokens"],
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        usage["completion_tokens"],
    )
