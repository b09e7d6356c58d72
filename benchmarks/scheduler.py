"""The scheduler's own time for a step, and the same with ten times the queue, blocks or tenants."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count

from actors.engine.plan import StepResult
from actors.engine.scheduler import Scheduler, SchedulerConfig
from actors.protocol import EngineRequest
from benchmarks.harness import alternate, random_tokens, report
from cache.blocks import BlockPool
from cache.keys import block_keys
from cache.shares import Share

STEPS = 200


def stepper(queue: int = 500, blocks: int = 4000, tenants: int = 20) -> Callable[[], float]:
    """Every tenant has a backlog, and the cache is full. Gives microseconds a step."""
    scheduler, serial = Scheduler(BlockPool(blocks), SchedulerConfig(16, 4096, 512, 64)), count()
    scheduler.set_shares({str(tenant): Share() for tenant in range(tenants)})

    def run(steps: int) -> float:
        spent = 0.0
        for _ in range(steps):
            while len(scheduler.requests) < queue:
                prompt, number = random_tokens(256), next(serial)
                keys = block_keys(b"", prompt, 16)
                scheduler.add(
                    EngineRequest(str(number), str(number % tenants), prompt, b"", keys, 16)
                )
            began = time.thread_time()
            plan = scheduler.schedule()
            scheduler.pool.take_events()
            scheduler.commit(plan, StepResult([0] * sum(c.samples for c in plan.chunks)))
            spent += time.thread_time() - began
            scheduler.pacer.observe(plan, 0.15 * sum(c.stop - c.start for c in plan.chunks) / 512)
        return 1e6 * spent / steps

    while scheduler.pool.free > 64:
        run(10)
    return partial(run, STEPS)


def main() -> None:
    base = stepper()
    larger = {"queue": 5000, "blocks": 40_000, "tenants": 200}
    results = {
        f"{name} (microseconds)": alternate({"ten times": stepper(**{name: size}), "base": base}, 5)
        for name, size in larger.items()
    }
    report("scheduler", results)


if __name__ == "__main__":
    main()
