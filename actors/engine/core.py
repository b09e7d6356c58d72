"""The step loop. It owns the scheduler, on a thread of its own; others send it commands."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Literal, TypeVar

from actors.config import EngineSettings
from actors.engine.plan import Runner, StepPlan, StepResult
from actors.engine.scheduler import Scheduler
from actors.protocol import EngineError, EngineOutput, EngineRequest, Load

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

EXPIRY_SECONDS = 0.25  # between two looks for requests that have waited too long


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        report: Callable[[list[EngineOutput]], object],
        stuck_seconds: float = EngineSettings.step_timeout,
    ) -> None:
        """Starts the loop. `report` runs on its thread, and must not block."""
        self.scheduler, self.runner, self.load = scheduler, runner, Load()
        # Takes the cache's events, always before a step writes over blocks that it evicted.
        self.drain: Callable[[], object] = scheduler.kv.take_events
        self._report, self._stuck_seconds, self._busy_seconds = report, stuck_seconds, 0.0
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._step_began: float | None = None
        self._turn_began: float | None = None
        self._failure, self._stopping = "", False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def add(self, request: EngineRequest) -> None:
        self._commands.put(partial(self._add, request))

    def abort(self, request_id: str, error: EngineError | None = None) -> None:
        self._commands.put(partial(self.scheduler.abort, request_id, error))

    def ask(self, command: Callable[[], T]) -> Future[T]:
        """Run `command` on the loop's thread, between two steps. If it raises, the loop ends."""
        answer: Future[T] = Future()
        answer.set_running_or_notify_cancel()  # so that the asker's leaving doesn't cancel it
        self._commands.put(lambda: answer.set_result(command()))
        return answer

    def wake(self) -> None:
        """Plan again. Whoever has a request wait for KV calls this when that has come."""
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
        if self._failure or not (self._thread.is_alive() or self._stopping):
            raise RuntimeError(self._failure or "the step loop has ended")
        if began is not None and time.monotonic() - began > self._stuck_seconds:
            raise RuntimeError(f"a step has been running for over {self._stuck_seconds:g} s")

    def _add(self, asked: EngineRequest) -> None:
        request = self.scheduler.add(asked, preparing=bool(asked.grammar or asked.adapter))

        def prepared(future: Future[EngineError | None]) -> None:
            if request.finish_reason:  # The runner may have kept what it made meanwhile.
                self.runner.submit(StepPlan(finished=[request.id]))
            elif error := future.result():
                self.scheduler.abort(request.id, error)
            else:
                self.scheduler.enqueue(request)

        if self._failure:
            self.scheduler.abort(request.id, EngineError("replica", "refused", self._failure))
        elif request.preparing and not request.finish_reason:
            preparing = self.runner.prepare(asked)
            preparing.add_done_callback(lambda done: self._commands.put(partial(prepared, done)))

    def _run(self) -> None:
        scheduler, pool, idle, expire_at = self.scheduler, self.scheduler.pool, True, 0.0
        while not self._stopping:
            self._take_commands(wait=idle)
            if scheduler.clock() >= expire_at:
                expire_at = scheduler.clock() + EXPIRY_SECONDS
                scheduler.expire()
            before, plan = len(scheduler.running), scheduler.schedule()
            self.drain()
            outputs = self._step(plan)
            self.drain()
            running = len(scheduler.running)
            idle = not plan.scheduled and running == before  # A preemption alone makes room.
            self.load = Load(running, len(scheduler.requests) - running, pool.held, pool.cached)
            if outputs:
                self._report(outputs)

    def _take_commands(self, *, wait: bool) -> None:
        self._turn_began, commands = None, []
        with contextlib.suppress(Empty):
            commands.append(self._commands.get(wait, EXPIRY_SECONDS if self.load.waiting else None))
        self._turn_began = time.monotonic()
        for command in commands + [self._commands.get() for _ in range(self._commands.qsize())]:
            command()

    def _step(self, plan: StepPlan) -> list[EngineOutput]:
        self._step_began = began = time.monotonic()
        try:
            result = self.runner.submit(plan).result()
        except Exception as error:  # A request's own error is in its result instead.
            if not isinstance(error, MemoryError) or plan.tokens <= 1:
                return self._give_up(plan, error)
            logger.warning("A step ran out of memory, so steps will be smaller: %s", error)
            self.scheduler.shrink(plan)
            return []
        finally:
            self._busy_seconds += time.monotonic() - began
            self._step_began = None
        if plan.scheduled:
            self.scheduler.pacer.observe(plan, time.monotonic() - began)
        return self.scheduler.commit(plan, result)

    def _give_up(self, plan: StepPlan, error: Exception) -> list[EngineOutput]:
        """Send every request elsewhere, and fail the health check so as to be replaced."""
        logger.error("The device has failed.", exc_info=error)
        self._failure = f"a step failed with {type(error).__name__}; see the replica's log"
        in_step = {each.id for each in plan.scheduled}
        for id, request in list(self.scheduler.requests.items()):
            request.in_flight = 0
            code: Literal["failed", "refused"] = "failed" if id in in_step else "refused"
            self.scheduler.abort(id, EngineError("replica", code, self._failure))
        return self.scheduler.commit(StepPlan(), StepResult())
