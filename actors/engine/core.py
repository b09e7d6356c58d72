"""The step loop. It owns the scheduler, on a thread of its own; others send it commands."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

from actors.config import EngineSettings
from actors.engine.plan import Runner, StepPlan
from actors.engine.request import Equipment, Update
from actors.engine.scheduler import Scheduler
from actors.protocol import EngineRequest, Load

logger = logging.getLogger("ray.serve")
T = TypeVar("T")

FAILED_STEPS = 3  # in a row: the device is broken, rather than one batch


class Report(NamedTuple):
    """All that happened in one turn of the loop."""

    updates: list[Update]
    load: Load


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        report: Callable[[Report], object],
        drain: Callable[[], object],
        stuck_seconds: float = EngineSettings.step_timeout,
    ) -> None:
        """Starts the loop. The callbacks run on its thread, and must not block.

        `drain` takes the pool's events, always before a step writes over blocks that it evicted.
        """
        self._scheduler, self._runner = scheduler, runner
        self._report, self._drain = report, drain
        self._stuck_seconds, self._busy_seconds = stuck_seconds, 0.0
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._step_began: float | None = None
        self._turn_began: float | None = None
        self._failed_steps = 0
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, order: EngineRequest, equipment: Equipment | None = None) -> None:
        self._scheduler.check(order)
        self._commands.put(partial(self._scheduler.add, order, equipment))

    def cancel(self, request_id: str) -> None:
        self._commands.put(partial(self._scheduler.cancel, request_id))

    def ask(self, command: Callable[[], T]) -> Future[T]:
        """Run `command` on the loop's thread, between two steps. If it raises, the loop ends."""
        answer: Future[T] = Future()
        answer.set_running_or_notify_cancel()  # so that the asker's leaving doesn't cancel it
        self._commands.put(lambda: answer.set_result(command()))
        return answer

    def wake(self) -> None:
        """Plan again. Whoever parks a request calls this when its future is done."""
        self._commands.put(lambda: None)

    def stop(self) -> None:
        """Return once the step under way has ended."""
        self._stopping = True
        self.wake()
        self._thread.join()

    def idle_clock(self) -> float:
        """A clock that stands still during steps."""
        return (self._step_began or time.monotonic()) - self._busy_seconds

    def check_health(self) -> None:
        began = self._turn_began
        if not self._thread.is_alive() and not self._stopping:
            raise RuntimeError("the step loop has ended")
        if began is not None and time.monotonic() - began > self._stuck_seconds:
            raise RuntimeError(f"a step has been running for over {self._stuck_seconds:g} s")
        if self._failed_steps >= FAILED_STEPS:
            raise RuntimeError(f"the last {self._failed_steps} steps failed")

    def _run(self) -> None:
        scheduler, pool, idle = self._scheduler, self._scheduler.pool, True
        while not self._stopping:
            self._turn_began = None
            first = self._commands.get() if idle else lambda: None
            self._turn_began = time.monotonic()
            first()
            for _ in range(self._commands.qsize()):
                self._commands.get()()
            before = len(scheduler.running)
            plan = scheduler.schedule()
            self._drain()
            updates = self._step(plan) if plan.chunks else []
            self._drain()
            running = len(scheduler.running)
            idle = (
                not plan.chunks and running == before
            )  # A preemption alone makes room: plan again.
            load = Load(running, len(scheduler.requests) - running, pool.held, pool.cached)
            self._report(Report(updates, load))

    def _step(self, plan: StepPlan) -> list[Update]:
        self._step_began = began = time.monotonic()
        try:
            result = self._runner.run(plan)
        except MemoryError as error:
            logger.warning("A step ran out of memory, so steps will be smaller: %s", error)
            return self._scheduler.shrink(plan)
        except Exception:
            logger.exception("A step failed, and with it %d requests.", len(plan.chunks))
            self._failed_steps += 1
            return self._scheduler.fail(plan)
        finally:
            self._busy_seconds += time.monotonic() - began
            self._step_began = None
        self._failed_steps = 0
        self._scheduler.pacer.observe(plan, time.monotonic() - began)
        return self._scheduler.commit(plan, result)
