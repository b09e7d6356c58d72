"""The step loop. It owns the scheduler, on a thread of its own; others send it commands.

A step is planned and launched while the one before it is still on the device. Only then does the
loop wait for that one, and commit it.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar

from actors.config import EngineSettings
from actors.engine.plan import Interruptible, Runner, StepFuture, StepPlan
from actors.engine.scheduler import Scheduler
from actors.protocol import EngineError, EngineOutput, EngineRequest, Load

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

EXPIRY_SECONDS = 0.25  # between two looks for requests that have waited too long
MOST_PAUSED = 2  # steps at once, each in the middle of the one before


class _Flight(NamedTuple):
    plan: StepPlan
    future: StepFuture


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
        self._flight: _Flight | None = None  # launched, and not yet committed
        self._step_began: float | None = None
        self._turn_began: float | None = None
        self._failure, self._stopping = "", False
        self._paused, self._paused_seconds = 0, 0.0  # steps; and of those, the running one's pauses
        if isinstance(runner, Interruptible):
            runner.pause_with(self._give_way)
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def add(self, request: EngineRequest) -> None:
        self._commands.put(partial(self._add, request))

    def abort(self, request_id: str, error: EngineError | None = None) -> None:
        self._commands.put(partial(self.scheduler.abort, request_id, error))

    def ask(self, command: Callable[[], T]) -> Future[T]:
        """Run `command` on the loop's thread, between two launches. If it raises, the loop ends."""
        answer: Future[T] = Future()
        answer.set_running_or_notify_cancel()  # so that the asker's leaving doesn't cancel it
        self._commands.put(lambda: answer.set_result(command()))
        return answer

    async def call(self, command: Callable[[], T]) -> T:
        """`ask`, for an event loop."""
        return await asyncio.wrap_future(self.ask(command))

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
        if self._paused and asked.id in self.scheduler.requests:  # A paused step has its namesake.
            self.add(asked)
            return
        if self._flight and asked.id in self.scheduler.requests:  # Its namesake has just ended.
            self._report(self._step(StepPlan()))
        request = self.scheduler.add(
            asked, preparing=bool(asked.grammar or asked.adapter or asked.images)
        )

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
            self.scheduler.locate(request)
            hit = max(self.scheduler.kv.hit(request), request.fetchable) if asked.images else 0
            cached = hit * self.scheduler.config.block_size
            request.preparation = future = self.runner.prepare(asked, cached)
            future.add_done_callback(lambda done: self._commands.put(partial(prepared, done)))

    def _run(self) -> None:
        scheduler, pool, idle, expire_at = self.scheduler, self.scheduler.pool, True, 0.0
        while not self._stopping:
            self._take_commands(wait=idle)
            if scheduler.clock() >= expire_at:
                expire_at = scheduler.clock() + EXPIRY_SECONDS
                scheduler.expire()
            before, flying, plan = len(scheduler.running), self._flight, scheduler.schedule()
            self.drain()
            outputs = self._step(plan)
            self.drain()
            running = len(scheduler.running)
            # A preemption alone makes room.
            idle = not (plan.scheduled or flying) and running == before
            self.load = Load(running, len(scheduler.requests) - running, pool.held, pool.cached)
            if outputs:
                self._report(outputs)
        if self._flight and (outputs := self._step(StepPlan())):
            self._report(outputs)

    def _give_way(self) -> None:
        """In the middle of a step, run another for any newcomers who outrank its requests."""
        if self._commands.empty() or self._paused == MOST_PAUSED:
            return
        began, before, self._paused_seconds = time.monotonic(), self._paused_seconds, 0.0
        self._paused += 1
        try:
            self._take_commands(wait=False)
            if outputs := self._step(self.scheduler.schedule(interrupting=True)):
                self._report(outputs)
        finally:
            self._paused -= 1
            self._paused_seconds = before + time.monotonic() - began

    def _take_commands(self, *, wait: bool) -> None:
        self._turn_began, commands = None, []
        with contextlib.suppress(Empty):
            commands.append(self._commands.get(wait, EXPIRY_SECONDS if self.load.waiting else None))
        self._turn_began = time.monotonic()
        for command in commands + [self._commands.get() for _ in range(self._commands.qsize())]:
            command()

    def _step(self, plan: StepPlan) -> list[EngineOutput]:
        """Launch `plan` and commit the step before it, and `plan` too if it is already done."""
        self._step_began = began = time.monotonic()
        earlier, self._flight, outputs = self._flight, None, []
        try:
            future = self._launch(plan)
            if earlier:
                outputs += self._commit(*earlier)
            if not future:
                self.scheduler.shrink(plan)
            elif not plan.scheduled or future.done():
                outputs += self._commit(plan, future)
            else:
                self._flight = _Flight(plan, future)
        except Exception as error:  # A request's own error is in its result instead.
            outputs += self._give_up([plan, earlier.plan] if earlier else [plan], error)
        finally:
            self._busy_seconds += time.monotonic() - began
            self._step_began, self._paused_seconds = None, 0.0
        return outputs

    def _launch(self, plan: StepPlan) -> StepFuture | None:
        try:
            return self.runner.submit(plan)
        except MemoryError as error:
            if plan.tokens <= 1:
                raise
            logger.warning("A step ran out of memory, so steps will be smaller: %s", error)
            return None

    def _commit(self, plan: StepPlan, future: StepFuture) -> list[EngineOutput]:
        result = future.result()
        if plan.scheduled:
            self.scheduler.pacer.observe(plan, result.seconds - self._paused_seconds)
        for each in result.results.values():
            if each.late_mask:
                each.late_mask.add_done_callback(lambda _: self.wake())
        return self.scheduler.commit(plan, result)

    def _give_up(self, plans: list[StepPlan], error: Exception) -> list[EngineOutput]:
        """Send every request elsewhere, and fail the health check so as to be replaced."""
        logger.error("The device has failed.", exc_info=error)
        self._failure = why = f"a step failed with {type(error).__name__}; see the cluster's output"
        in_step = {each.id for plan in plans for each in plan.scheduled}
        return self.scheduler.abandon(
            lambda id: EngineError("replica", "failed" if id in in_step else "refused", why)
        )
