"""Real servers for tests: Warmfront and Redis, each in its own process and on its own port."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
import psutil
import ray
import redis
from ray import serve

from benchmarks.cluster import free_port, write_config
from cluster.cli.configfile import read_config
from cluster.control import ray_serve
from cluster.control.embedded_redis import find_binary

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def eventually(condition, seconds=90):
    """The first true value of `condition`. The limit only ends a hang: it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.2)
    return value


def _heed_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job inherits "ignore".


class Server:
    """A Warmfront started by `command` in `folder`, on a Ray cluster of its own."""

    def __init__(self, command, folder, port, admin_key=None, env=None):
        self.folder, self.port, self.admin_key = folder, port, admin_key
        self.url = f"http://127.0.0.1:{port}"
        self.log = folder.parent / f"{folder.name}-{time.time_ns()}.log"
        env = os.environ | {"RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0"} | (env or {})
        env["RAY_DEDUP_LOGS"] = "0"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, stdout=log, stderr=log, env=env, preexec_fn=_heed_interrupts
            )
        self.sockets = []
        self.http = self.client(admin_key)

    @classmethod
    def configured(cls, folder, env=None, **args):
        port, metrics_port = free_port(), free_port()
        options = "--no-ray-dashboard", f"--metrics-port={metrics_port}"
        command = [BIN / "warmfront", "serve", *options, write_config(folder, port, **args)]
        server = cls(command, folder, port, args.get("admin_key"), env)
        server.metrics_port = metrics_port
        return server

    def __enter__(self):
        try:
            self.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        serve.context._disconnect()  # or the next cluster's handle would ask this controller
        ray.shutdown()
        if self.process.poll() is None:
            children = psutil.Process(self.process.pid).children(recursive=True)
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(60)
            self.process.kill()
            for child in psutil.wait_procs(children, timeout=5)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()

    def client(self, key=None):
        """Each request has a connection of its own, and so may reach any gateway."""
        headers = {"connection": "close"} | ({"authorization": f"Bearer {key}"} if key else {})
        return httpx.Client(base_url=self.url, headers=headers, timeout=120)

    def openai(self, tenant=None, key=None):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or self.admin_key or "unused",
            default_headers={"x-tenant": tenant} if tenant else {},
            max_retries=0,
        )

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(httpx.TransportError):
                # Several times, to hear from each gateway.
                return all(self.http.get("/ready?pools=all").is_success for _ in range(16))

        eventually(ready, 240)

    def command(self, *words):
        env = os.environ | {"WARMFRONT_URL": self.url, "WARMFRONT_ADMIN_KEY": self.admin_key}
        return subprocess.run([BIN / "warmfront", *words], env=env, capture_output=True, text=True)

    @contextlib.contextmanager
    def flag(self, name):
        """A file that the shared cluster's hooks look for."""
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    def status(self):
        return self.http.get("/admin/status").raise_for_status().json()

    def replicas(self, pool="shared"):
        return self.status()["pools"].get(pool, {"replicas": []})["replicas"]

    def work(self):
        """What all replicas have in hand."""
        replicas = [r for pool in self.status()["pools"].values() for r in pool["replicas"]]
        counts = {key: sum(r[key] for r in replicas) for key in ("running", "waiting")}
        return counts | {"held": sum(r["blocks"]["held"] for r in replicas)}

    def recorded_load(self):
        """The requests that the gateways count as in flight."""
        return sum(
            r["routed"] for pool in self.status()["pools"].values() for r in pool["replicas"]
        )

    def complete_when_idle(self, *args, **options):
        """Routed with no load in view. Each look reaches one gateway, so there are several."""
        eventually(lambda: not any(self.recorded_load() for _ in range(12)))
        return self.complete(*args, **options)

    def redis(self):
        """A client of the embedded Redis."""
        sockets = psutil.Process(self.status()["redis"]["pid"]).net_connections("unix")
        return redis.Redis(unix_socket_path=next(s.laddr for s in sockets if s.laddr))

    def cached_blocks(self, tenant, on=lambda replica: True):
        """The tenant's entries in the directory."""
        with self.redis() as client:
            names = client.keys(f"*:directory:*:{{{tenant}}}:*")
            return sum(client.hlen(n) for n in names if on(n.decode().rpartition(":")[2]))

    def kill_and_wait(self, *listed):
        """Kill processes that status lists."""
        gateways = len(self.status()["gateways"])
        for process in listed:
            psutil.Process(process["pid"]).kill()
        eventually(lambda: not any(psutil.pid_exists(process["pid"]) for process in listed))
        self.wait_until_ready()
        eventually(
            lambda: sum(psutil.pid_exists(g["pid"]) for g in self.status()["gateways"]) == gateways
        )
        self.wait_until_ready()

    def send(self, body, tenant="default"):
        """Start a completion, and return its socket without reading from it."""
        content = json.dumps(body)
        connection = socket.create_connection(("127.0.0.1", self.port))
        self.sockets.append(connection)
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nx-tenant: {tenant}\r\n"
            f"authorization: Bearer {self.admin_key}\r\ncontent-type: application/json\r\n"
            f"content-length: {len(content)}\r\n\r\n{content}".encode()
        )
        return connection

    def complete(self, prompt, tenant="default", **options):
        """The response's JSON, with `replica`, `text` and `cached` added."""
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0} | options
        response = self.http.post("/v1/completions", json=body, headers={"x-tenant": tenant})
        assert response.status_code == 200, response.text
        result = response.json()
        return result | {
            "replica": response.headers["x-replica"],
            "text": result["choices"][0]["text"],
            "cached": result["usage"]["prompt_tokens_details"]["cached_tokens"],
        }

    @property
    def ray_address(self):
        children = psutil.Process(self.process.pid).children()
        raylet = next(child for child in children if child.name() == "raylet")
        return next(a for a in raylet.cmdline() if a.startswith("--gcs-address=")).split("=")[1]

    @property
    def handle(self):
        if not ray.is_initialized():
            ray.init(address=self.ray_address, log_to_driver=False)
        return serve.get_app_handle("warmfront")

    def apply(self, **args):
        """Start applying a changed config. Returns the pids of the gateways that it replaces."""
        old = self.handle.status.remote().result()["gateways"]
        ray_serve.deploy_config(read_config(write_config(self.folder, self.port, **args)).serve)
        return {gateway["pid"] for gateway in old}


class RedisServer:
    """Keeps nothing on disk, so it comes back empty."""

    def __init__(self, folder, *options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._command = [find_binary(), "--bind", "127.0.0.1", "--dir", folder, "--save", ""]
        self._options = options or ["--port", str(self.port)]
        self.process = None

    def start(self):
        self.process = subprocess.Popen([*self._command, *self._options], stdout=subprocess.DEVNULL)
        listening = psutil.Process(self.process.pid).net_connections
        eventually(lambda: any(connection.status == "LISTEN" for connection in listening()))
        return self

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def client(self):
        return redis.Redis.from_url(self.url)


@contextlib.contextmanager
def redis_under_sentinel(folder):
    """Yields the URL, the master and its replica. The URL's first sentinel doesn't exist."""
    master, replica, sentinel = (RedisServer(folder) for _ in range(3))
    (config := folder / "sentinel.conf").write_text(
        f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
        "sentinel down-after-milliseconds main 3000\nsentinel failover-timeout main 5000\n"
    )
    sentinel._command = [find_binary(), config, "--sentinel", "--bind", "127.0.0.1"]
    master._options += "--repl-diskless-sync-delay", "0"
    replica._options += "--replicaof", "127.0.0.1", str(master.port)
    try:
        master.start(), replica.start()
        eventually(lambda: replica.client().info()["master_link_status"] == "up")
        sentinel.start()
        eventually(lambda: sentinel.client().sentinel_slaves("main"))
        yield (
            f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/main",
            master,
            replica,
        )
    finally:
        for server in master, replica, sentinel:
            server.stop()
