"""The scheduler's own time for a step, and the same with ten times the queue, blocks or tenants."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count, repeat
from typing import Any

from actors.protocol import EngineRequest
from benchmarks.harness import alternate, random_tokens, report
from benchmarks.scheduling import bare_scheduler, result_of
from cache.keys import block_keys
from cache.shares import Share

STEPS = 200


def stepper(queue: int = 500, blocks: int = 4000, tenants: int = 20) -> Callable[[], float]:
    """Every tenant has a backlog, and the cache is full. Gives microseconds a step."""
    limits: dict[str, Any] = {"max_model_len": 4096, "max_step_tokens": 512, "max_running": 64}
    scheduler, serial = bare_scheduler(kv_blocks=blocks, **limits), count()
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
            scheduler.commit(plan, result_of(scheduler, plan, repeat(0)))
            spent += time.thread_time() - began
            scheduler.pacer.observe(plan, 0.15 * plan.tokens / 512)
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
