"""How much a gateway's memory grows for a 200 MiB upload, and for 100 readers that never read."""

import json
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil

from benchmarks.cluster import running_cluster
from benchmarks.harness import report
from benchmarks.tiny import WHOLE_VOCABULARY, save_model

READERS, UPLOAD_BYTES, PATIENCE_SECONDS = 100, 200 << 20, 240


def growth(gateway: psutil.Process, work: Callable[[], object]) -> float:
    """The peak of resident memory during the work, over that before it, in MB."""
    sizes, worker = [gateway.memory_info().rss], threading.Thread(target=work)
    worker.start()
    while worker.is_alive():
        sizes.append(gateway.memory_info().rss)
        time.sleep(0.02)
    return (max(sizes) - sizes[0]) / 1e6


def upload(url: str, size: int) -> None:
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        sent = {"data": {"purpose": "batch"}, "files": {"file": file}}
        httpx.post(f"{url}/v1/files", timeout=120, **sent).raise_for_status()  # type: ignore[arg-type]


def never_read(url: str, gateway: psutil.Process) -> None:
    """Until the gateway has dropped them all."""
    body = json.dumps({"prompt": "Go", "max_tokens": 8000, "stream": True, "ignore_eos": True})
    head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    with ExitStack() as readers:
        ports = set()
        for _ in range(READERS):
            reader = readers.enter_context(socket.socket())
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            reader.connect(("127.0.0.1", urlsplit(url).port))
            reader.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
            ports.add(reader.getsockname()[1])
        began, left = time.monotonic(), READERS
        while left and time.monotonic() < began + PATIENCE_SECONDS:
            time.sleep(1)
            left = sum(bool(c.raddr) and c.raddr.port in ports for c in gateway.net_connections())
        print(f"{READERS - left} readers were dropped within {time.monotonic() - began:.0f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model), WHOLE_VOCABULARY)
        engine = {"threads": 1, "max_running": READERS}
        with running_cluster(model=model, engine=engine, shared={"replicas": 1}) as url:
            gateway = psutil.Process(httpx.get(f"{url}/admin/status").json()["gateways"][0]["pid"])
            upload(url, 1)
            grown = {
                "the upload": [growth(gateway, lambda: upload(url, UPLOAD_BYTES))],
                "the readers": [growth(gateway, lambda: never_read(url, gateway))],
            }
    report("backpressure", {f"{case} (MB)": {"growth": mb} for case, mb in grown.items()})


if __name__ == "__main__":
    main()
