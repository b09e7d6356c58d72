"""Two Ray nodes, an external Redis and Warmfront on this machine, and the ways to break them."""

import contextlib
import ctypes
import os
import random
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import psutil
from redis import Redis

from actors.replica.link import SILENCE_SECONDS
from benchmarks.cluster import START_SECONDS, free_port, write_config
from cluster.cli.main import RAY_DEFAULTS
from cluster.control.embedded_redis import find_binary

GATEWAYS, REPLICAS = 2, 2
FREEZE_SECONDS = 4
PIDFD_GETFD = 438  # Linux's call for a copy of another process's descriptor
NODES = {"head": "127.0.0.2", "worker": "127.0.0.3"}  # Ray swaps 127.0.0.1 for a public address.


def wait_for(condition: Callable[[], object], what: str, seconds: float = START_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(httpx.HTTPError):
            if condition():
                return
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.5)


class Rig:
    """Kills only processes that it started, and their descendants."""

    def __init__(self, folder: Path, rng: random.Random) -> None:
        self.folder, self._rng = folder, rng
        self._ports = {name: free_port() for name in ("http", "ray", "redis")}
        self.url = f"http://127.0.0.1:{self._ports['http']}"
        self.redis = Redis("127.0.0.1", self._ports["redis"])
        self._http = httpx.Client(base_url=self.url, timeout=10, headers={"connection": "close"})
        self._started: dict[str, psutil.Popen] = {}
        self._env = os.environ | RAY_DEFAULTS
        self._env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        self._env["RAY_ADDRESS"] = f"{NODES['head']}:{self._ports['ray']}"
        self._env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # also read on Linux: allows a worker

    def start(self, **args: Any) -> None:
        self._start_redis()
        temporary = f"--temp-dir={self.folder / 'ray'}"
        port = f"--port={self._ports['ray']}"
        self._start_node("head", "--head", port, temporary, "--include-dashboard=false")
        self._start_worker()
        args |= {"shared": {"replicas": REPLICAS}, "gateway": {"replicas": GATEWAYS}}
        redis = f"redis://127.0.0.1:{self._ports['redis']}"
        config = write_config(self.folder, self._ports["http"], redis_url=redis, **args)
        self._run("warmfront", Path(sys.executable).with_name("warmfront"), "serve", config)
        self.wait_until_whole()
        if len({replica["node"] for replica in self.replicas()}) != 2:
            raise RuntimeError("the replicas aren't on both nodes")

    def close(self) -> None:
        for name in list(self._started):
            self._kill(name)

    def status(self) -> Any:
        return self._http.get("/admin/status").raise_for_status().json()

    def replicas(self) -> Any:
        return self.status()["pools"]["shared"]["replicas"]

    def resumes(self) -> int:
        return (self.folder / "warmfront.log").read_text().count("lost its replica")

    def wait_until_whole(self) -> None:
        def whole() -> bool:
            status, alive = self.status(), self._descendants()
            listed = [*status["gateways"], *status["pools"]["shared"]["replicas"]]
            running = sum(each["pid"] in alive for each in [*listed, status["supervisor"]])
            return bool(running == GATEWAYS + REPLICAS + 1 and status["redis"]["connected"])

        wait_for(lambda: all(whole() for _ in range(4)), "the cluster to be whole")

    def kill_replica(self) -> None:
        self._kill_one([self._busy_replica()])

    def kill_engine(self) -> None:
        self._kill_one([{"pid": self._busy_replica()["engine_pid"]}])

    def cut_links(self) -> None:
        """Those between the gateways and a busy engine, with both ends alive."""
        ours = self._descendants()
        engine = ours[self._busy_replica()["engine_pid"]]
        ends = {
            c.laddr for g in self.status()["gateways"] for c in ours[g["pid"]].net_connections()
        }
        with os.fdopen(os.pidfd_open(engine.pid)) as process:
            for link in (each for each in engine.net_connections() if each.raddr in ends):
                copy = ctypes.CDLL(None).syscall(PIDFD_GETFD, process.fileno(), link.fd, 0)
                with socket.socket(fileno=copy) as connection:
                    connection.shutdown(socket.SHUT_RDWR)

    def freeze_link(self) -> None:
        """One end of it, for longer than the other will wait."""
        ends = (
            self._busy_replica()["engine_pid"],
            self._rng.choice(self.status()["gateways"])["pid"],
        )
        (process := self._descendants()[self._rng.choice(ends)]).suspend()
        time.sleep(SILENCE_SECONDS + 2)
        with contextlib.suppress(psutil.NoSuchProcess):  # Its replica may have replaced it.
            process.resume()

    def _busy_replica(self) -> Any:
        busy: list[Any] = []

        def find_busy() -> bool:
            busy[:] = [replica for replica in self.replicas() if replica["running"]]
            return bool(busy)

        wait_for(find_busy, "a replica to have work")
        return self._rng.choice(busy)

    def kill_gateway(self) -> None:
        self._kill_one(self.status()["gateways"])

    def kill_supervisor(self) -> None:
        self._kill_one([self.status()["supervisor"]])

    def kill_node(self) -> None:
        self._kill("worker")
        self._start_worker()

    def freeze_redis(self) -> None:
        self._started["redis"].suspend()
        time.sleep(FREEZE_SECONDS)
        self._started["redis"].resume()

    def restart_redis(self) -> None:
        self._kill("redis")
        time.sleep(1)
        self._start_redis()

    def empty_redis(self) -> None:
        self._kill("redis")
        shutil.rmtree(self.folder / "redis")
        self._start_redis()

    def _start_redis(self) -> None:
        (data := self.folder / "redis").mkdir(exist_ok=True)
        where = "--bind", "127.0.0.1", "--port", self._ports["redis"], "--dir", data
        self._run("redis", find_binary(), *where, "--appendonly", "yes", "--save", "")

    def _start_worker(self) -> None:
        self._start_node("worker", f"--address={self._env['RAY_ADDRESS']}")

    def _start_node(self, name: str, *options: str) -> None:
        ray = Path(sys.executable).with_name("ray")
        own = "--num-cpus=1", "--num-gpus=0", "--dashboard-agent-listen-port=0"
        log = self._run(
            name, ray, "start", "--block", f"--node-ip-address={NODES[name]}", *own, *options
        )
        wait_for(lambda: "Ray runtime started" in log.read_text(), str(log), 90)

    def _run(self, name: str, *words: object) -> Path:
        with (path := self.folder / f"{name}.log").open("w") as log:
            self._started[name] = psutil.Popen(
                list(map(str, words)),
                cwd=self.folder,
                env=self._env | {"PYTHONUNBUFFERED": "1"},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        return path

    def _descendants(self) -> dict[int, psutil.Process]:
        return {p.pid: p for root in self._started.values() for p in root.children(recursive=True)}

    def _kill_one(self, listed: list[dict[str, int]]) -> None:
        (process := self._descendants()[self._rng.choice(listed)["pid"]]).kill()
        process.wait(60)

    def _kill(self, name: str) -> None:
        root = self._started.pop(name)
        for process in root, *root.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        root.wait()
