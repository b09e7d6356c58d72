"""The embedded Redis. It is a Serve application of its own, so a config change leaves it be."""

import asyncio
import contextlib
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import ray
from filelock import BaseFileLock, FileLock, Timeout
from ray import serve
from redis.asyncio import Redis

from cache.connection import REDIS_ERRORS, RedisAddress, too_old
from cluster.config import Settings
from cluster.control import ray_serve
from cluster.control.release import RELEASE

APP = "warmfront-redis"
DEPLOYMENT = "EmbeddedRedis"
GATEWAY = f"gateway-{RELEASE}"  # the name of its connections
LINGER_SECONDS = 20
INSTALL_HINT = (
    "neither redis-server nor valkey-server is on PATH: install 6.2 or later (apt install "
    "redis-server, dnf install valkey, brew install redis), or set redis_url"
)


def find_binary() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def lock_state(state_dir: Path, patience: float = 0) -> BaseFileLock:
    """Claim `state_dir` until the lock is released."""
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        (lock := FileLock(state_dir / "lock", thread_local=False)).acquire(patience)
    except Timeout:
        raise OSError(f"state_dir {state_dir} is in use by another Warmfront") from None
    return lock


def redis_address(settings: Settings) -> RedisAddress:
    url = settings.redis_url or f"unix://{_socket(settings.state_dir)}"
    return RedisAddress(url, settings.redis_prefix)


def check_version(settings: Settings) -> None:
    """Raise if the Redis that would be used is too old. One that is away may still turn up."""
    version = None
    if settings.redis_url:
        with ThreadPoolExecutor(1) as thread:  # The caller's may be running a loop.
            version = thread.submit(asyncio.run, _version_of(redis_address(settings))).result()
    elif binary := find_binary():
        printed = subprocess.run([binary, "--version"], capture_output=True, text=True).stdout
        version = next(iter(re.findall(r" v=(\S+)", printed)), None)
    if version and not settings.allow_old_redis and (problem := too_old(version)):
        raise ValueError(f"{problem}. Upgrade it, or set allow_old_redis to go without jobs.")


async def _version_of(address: RedisAddress) -> str | None:
    with contextlib.suppress(*REDIS_ERRORS):
        async with address.connect() as redis:
            return str((await redis.info("server"))["redis_version"])
    return None


def application(state_dir: Path, stamp: str) -> serve.Application:
    options = ray_serve.options(3 * LINGER_SECONDS, stamp=stamp, resources=ray_serve.ON_HEAD)
    return serve.deployment(EmbeddedRedis).options(**options).bind(state_dir, _socket(state_dir))


def _socket(state_dir: Path) -> Path:
    # A socket's path holds about 100 bytes, so it can't go in `state_dir`. With the Ray session in
    # its name, a cluster that failed to get the lock doesn't reach the Redis of the one that did.
    owner = f"{ray.get_runtime_context().get_session_name()}:{state_dir}"
    folder = f"warmfront-{sha256(owner.encode()).hexdigest()[:16]}"
    return Path("/tmp", folder, "redis.sock")


class EmbeddedRedis:
    async def __init__(self, state_dir: Path, socket: Path) -> None:  # type: ignore[misc]
        if not (binary := find_binary()):
            raise OSError(INSTALL_HINT)
        # In an upgrade, the server that this one replaces still has the lock.
        self._lock = await asyncio.to_thread(lock_state, state_dir, 2 * LINGER_SECONDS)
        self._socket = socket
        data = state_dir / "redis"
        for folder in data, socket.parent:
            folder.mkdir(exist_ok=True)
            folder.chmod(0o700)  # fails unless the folder is ours
        self._log = data / "redis.log"
        self._command = [
            *(["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []),
            *(binary, "--port", "0", "--unixsocket", str(socket), "--unixsocketperm", "700"),
            *("--dir", str(data), "--appendonly", "yes", "--save", "", "--loglevel", "warning"),
        ]
        self._start()
        async with self._client() as redis:
            while self._process.poll() is None:
                try:
                    await redis.ping()
                    return
                except REDIS_ERRORS:
                    await asyncio.sleep(0.05)
        raise OSError(f"{binary} ended with status {self._process.returncode}; see {self._log}")

    async def check_health(self) -> None:
        if self._process.poll() is not None:
            self._start()

    async def __del__(self) -> None:
        if hasattr(self, "_process"):
            await self._outlive_gateways()
            self._process.terminate()  # It writes its log to disk first.
            await asyncio.to_thread(self._process.wait)
            shutil.rmtree(self._socket.parent, ignore_errors=True)
            self._lock.release()

    async def _outlive_gateways(self) -> None:
        """Serve stops us with the gateways, which have usage to write until they have drained."""
        with contextlib.suppress(*REDIS_ERRORS):
            async with asyncio.timeout(LINGER_SECONDS), self._client() as redis:
                while any(each["name"] == GATEWAY for each in await redis.client_list()):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)

    def _client(self) -> Redis:
        return Redis.from_url(f"unix://{self._socket}")

    def _start(self) -> None:
        # The death signal comes when the starting thread ends, so start from the event loop's.
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)
