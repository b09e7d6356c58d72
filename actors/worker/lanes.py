"""A thread for each tenant that has work, so that work waits only behind its own tenant's."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Queue = SimpleQueue[tuple[Future[Any], Callable[[], Any]]]

IDLE_SECONDS = 5.0  # after which a thread ends
STACK_BYTES = 16 << 20  # llguidance recurses, and some platforms give a thread far less than this


class Lanes:
    def __init__(self, niceness: int = 0) -> None:
        """A thread's priority is that much lower than that of whoever submits its first work."""
        self._niceness, self._lock = niceness, threading.Lock()
        self._queues: dict[str, _Queue] = {}

    def submit(self, tenant: str, work: Callable[[], T]) -> Future[T]:
        """Work that is cancelled before its turn is skipped."""
        future = Future[T]()
        with self._lock:
            if not (queue := self._queues.get(tenant)):
                queue = _Queue()
                threading.stack_size(STACK_BYTES)
                threading.Thread(target=self._serve, args=(tenant, queue), daemon=True).start()
                self._queues[tenant] = queue
            queue.put((future, work))
        return future

    def _serve(self, tenant: str, queue: _Queue) -> None:
        if sys.platform == "linux":  # where a priority is a thread's own
            os.nice(self._niceness)
        while True:
            try:
                _run(*queue.get(timeout=IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if queue.empty():
                        del self._queues[tenant]
                        return


def _run(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # A panic in llguidance is no `Exception`.
            future.set_exception(error)
