"""Starts a cluster for a benchmark, and connects to it."""

import contextlib
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import yaml

START_SECONDS = 300
ROOT = Path(__file__).parents[1]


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
