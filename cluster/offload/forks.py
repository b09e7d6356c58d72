"""Runs a function in a process that lasts for that one call.

A gateway has threads, and so can't fork. It keeps a small child that does: each call hands that a
socket, which carries the pickled call and its result. A fork waits for no other, gives all its
memory back, and can crash without harm.
"""

import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# What calls are made of. A fork would import anything else anew each time.
_PRELOADED = ["cluster.jobs.batch_input", "cluster.jobs.records", "cluster.protocol.schemas"]
_NICENESS = 19  # below a CPU engine's step loop


class ForkLostError(Exception):
    """The process ended without a result."""


class ForkServer:
    """It ends when this process does, since its socket then closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self._lock:
            if self._process and self._process.poll() is None:
                return
            self._control, theirs = socket.socketpair()
            program = f"from {__name__} import serve; serve()"
            env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", program], stdin=theirs.fileno(), env=env
                )

    def fork(self) -> socket.socket:
        self.start()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return ours


SERVER = ForkServer()


def forked(work: Callable[..., T], *args: Any) -> T:
    """Blocks. Pickle reads and writes a frame at a time, and lets go of the GIL for each."""
    try:
        with SERVER.fork() as connection, connection.makefile("rwb") as stream:
            pickle.dump((work, args), stream)
            stream.flush()
            result, error = pickle.load(stream)
    except (ConnectionError, EOFError, pickle.UnpicklingError):
        raise ForkLostError(f"the process for {work!r:.100} ended early") from None
    if error:
        raise error
    return result  # type: ignore[no-any-return]


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for Serve, which lets us drain.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that forks need no reaping
    os.nice(_NICENESS)
    gc.disable()
    sys.set_int_max_str_digits(640)  # Spelling a number takes time by the square of its length.
    for module in _PRELOADED:
        importlib.import_module(module)
    control = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if not os.fork():
                try:
                    control.close()
                    connection.sendall(_answer(connection))
                finally:
                    os._exit(0)


def _answer(connection: socket.socket) -> bytes:
    """Pickled before it is sent, so that the two processes don't both hold its objects."""
    work, args = pickle.load(connection.makefile("rb"))
    try:
        return pickle.dumps((work(*args), None))
    except Exception as error:
        return pickle.dumps((None, error))
