"""The processes of a replica's ranks: starting them, talking to them, and ending them."""

import ctypes
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, Protocol

import torch
from torch import distributed

from actors.config import EngineSettings, UnsupportedModelError
from actors.models.shard import Shard

logger = logging.getLogger("ray.serve")

_PROGRAM = "import gc; gc.disable(); from actors.parallel.follower import main; main()"
_PR_SET_PDEATHSIG = 1
LOADING_SECONDS = 1800  # that one rank may wait for another's weights


class RankError(Exception):
    """The ranks are out of step for good. No `RuntimeError`, lest it pass for lack of memory."""


class Rank(Protocol):
    shard: Shard

    def share(self, message: object = None) -> Any:
        """Rank 0's message, on every rank."""


class _Group(NamedTuple):
    size: int
    device: str
    seconds: float  # that a collective may take
    leader: int  # its pid
    store: int  # the descriptor of a file without a name, so that the rendezvous needs no port

    def join(self, rank: int) -> Shard:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        if gpu := torch.device("cuda", rank) if self.device == "cuda" else None:
            torch.cuda.set_device(gpu)
        distributed.init_process_group(
            "nccl" if gpu else "gloo",
            store=distributed.FileStore(f"/proc/self/fd/{self.store}", self.size),  # type: ignore[attr-defined]
            rank=rank,
            world_size=self.size,
            timeout=timedelta(seconds=self.seconds),
            device_id=gpu,
        )
        return Shard(rank, self.size)


class Leader:
    """Implements `Rank` for rank 0, and starts the others. They end when the calling thread does.

    `on_failure` gets the cause, once and on any thread. It should end the process: NCCL doesn't
    notice that a rank has gone, and would wait for it.
    """

    def __init__(
        self, settings: EngineSettings, on_failure: Callable[[str], object] = lambda _: None
    ) -> None:
        if sys.platform != "linux":
            raise UnsupportedModelError("tensor_parallel needs Linux")
        self.failure, self._on_failure, self._lock = "", on_failure, threading.Lock()
        self.processes, self._pipes = list[subprocess.Popen[bytes]](), list[Connection]()
        self._store = os.memfd_create("rendezvous")
        seconds = max(LOADING_SECONDS, settings.step_timeout)
        group = _Group(settings.tensor_parallel, settings.device, seconds, os.getpid(), self._store)
        with self.together():
            for rank in range(1, group.size):
                self._start(rank, group)
            for rank, pipe in enumerate(self._pipes, 1):
                pipe.recv()  # It has imported what it needs.
                threading.Thread(target=self._watch, args=(rank,), daemon=True).start()
            self.shard = group.join(0)

    def share(self, message: object = None) -> Any:
        pickled = pickle.dumps(message)
        for pipe in self._pipes:
            pipe.send_bytes(pickled)
        return message

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work that has collectives. If it fails, the others are left waiting at one."""
        if self.failure:
            raise RankError(self.failure)
        try:
            yield
        except Exception as error:
            logger.exception("Rank 0 can't go on.")
            self._fail(f"rank 0 failed with {type(error).__name__}: {error}")
            raise RankError(self.failure) from error

    def close(self) -> None:
        """After this, the process can lead other ranks."""
        self._on_failure = lambda _: None
        self._fail("the ranks were stopped")
        for process in self.processes:
            process.wait()
        distributed.destroy_process_group()
        os.close(self._store)

    def _start(self, rank: int, group: _Group) -> None:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), group.store],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self.processes.append(process)
        self._pipes.append(ours)
        ours.send((rank, group))

    def _watch(self, rank: int) -> None:
        try:
            cause = f"failed with {self._pipes[rank - 1].recv()}"
        except (EOFError, OSError):
            cause = f"ended with status {self.processes[rank - 1].wait()}"
        self._fail(f"rank {rank} {cause}")

    def _fail(self, cause: str) -> None:
        with self._lock:
            if not self.failure:
                self.failure = cause
                for process in self.processes:
                    process.kill()
                self._on_failure(cause)


class Follower:
    """Implements `Rank` for the others. Only the leader has the other end of its pipe."""

    def __init__(self, descriptor: int) -> None:
        self._pipe = Connection(descriptor)
        rank, group = self._pipe.recv()
        # By the kernel's doing, since a rank that is frozen or in a collective can do nothing.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != group.leader:
            sys.exit()
        self._pipe.send(None)
        self.shard: Shard = group.join(rank)

    def share(self, message: object = None) -> Any:
        return self._pipe.recv()

    def give_up(self, error: Exception) -> None:
        """Wait to be ended. Were it to leave, the others' errors could hide this one."""
        with suppress(EOFError, OSError):
            self._pipe.send(f"{type(error).__name__}: {error}")
            while True:
                self._pipe.recv_bytes()
