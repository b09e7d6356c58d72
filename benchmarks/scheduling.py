"""Drives a scheduler step by step, without the engine's thread."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from actors.config import ModelInfo, SchedulerConfig
from actors.engine.cacheless import cache_manager
from actors.engine.kv_cache_manager import KVCacheManager
from actors.engine.plan import RequestResult, Runner, StepPlan, StepResult
from actors.engine.scheduler import Scheduler
from actors.protocol import EngineOutput
from cache.checkpoints import KVCacheSpec


def bare_scheduler(
    clock: Callable[[], float] = time.monotonic, spec: KVCacheSpec | None = None, **settings: Any
) -> Scheduler:
    """With no model behind it."""
    config = replace(SchedulerConfig(max_step_ms=math.inf, speculation=False), **settings)
    return Scheduler(config, KVCacheManager(spec or KVCacheSpec(), config, clock, clock))


def scheduler_for(runner: Runner, model: ModelInfo) -> Scheduler:
    return Scheduler(model.settings, cache_manager(model), model.double_cost_context)


def step(scheduler: Scheduler, runner: Runner) -> list[EngineOutput]:
    plan = scheduler.schedule()
    return scheduler.commit(plan, runner.submit(plan).result())


def result_of(scheduler: Scheduler, plan: StepPlan, tokens: Iterable[int]) -> StepResult:
    """As if the requests that sample had drawn these tokens."""
    drawn, results = iter(tokens), {}
    for each in plan.scheduled:
        samples = each.stop >= len(scheduler.requests[each.id].tokens)
        results[each.id] = RequestResult(next(drawn) if samples else None)
    return StepResult(results)
