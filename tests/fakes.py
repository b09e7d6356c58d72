"""A scheduler with no model behind it."""

import math
import zlib
from itertools import count

from actors.engine.pacing import Pacer
from actors.engine.plan import StepResult
from actors.engine.scheduler import Scheduler, SchedulerConfig
from actors.protocol import EngineRequest
from cache.blocks import BlockPool
from cache.keys import block_keys, root_key


def next_token(context):
    return zlib.crc32(repr(list(context)).encode()) % 50


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class PagedEcho:
    """Stores each position's whole prefix as its KV, so any mix-up of blocks is caught."""

    def __init__(self, block_size=16):
        self.size, self.pages, self.computed = block_size, {}, 0

    def run(self, plan):
        for chunk in (chunk for chunk in plan.chunks if chunk.copied is not None):
            for offset in range(self.size):
                self.pages[self._slot(chunk, chunk.start)[0], offset] = self.pages[
                    chunk.copied, offset
                ]
        for chunk in plan.chunks:
            self.computed += chunk.stop - chunk.start
            for position in range(chunk.start, chunk.stop):
                self.pages[self._slot(chunk, position)] = chunk.tokens[: position + 1]
        for chunk in plan.chunks:
            for position in range(chunk.stop):
                assert self.pages[self._slot(chunk, position)] == chunk.tokens[: position + 1]
        return StepResult([next_token(chunk.tokens) for chunk in plan.chunks if chunk.samples])

    def _slot(self, chunk, position):
        return chunk.blocks[position // self.size], position % self.size


class Unpaced(Pacer):
    budget = math.inf


def make_scheduler(blocks=64, block_size=16, budget=64, slots=64, shares=None, clock=float, **more):
    scheduler = Scheduler(
        BlockPool(blocks, count().__next__),
        SchedulerConfig(block_size, 4096, budget, slots, **more),
        clock,
    )
    if shares:  # Without them it keeps any tenant's blocks.
        scheduler.set_shares(shares)
    if "max_step_ms" not in more:
        scheduler.pacer = Unpaced(math.inf, 4096)
    return scheduler


def make_order(name, prompt, max_tokens=4, tenant="acme", block_size=16, model="model", **more):
    root = root_key(fingerprint=model, tenant=tenant, generation="1")
    keys = block_keys(root, prompt, block_size)
    return EngineRequest(name, tenant, list(prompt), root, keys, max_tokens, **more)


def step(scheduler, runner):
    plan = scheduler.schedule()
    return scheduler.commit(plan, runner.run(plan) if plan.chunks else StepResult())


def run_all(scheduler, runner, *orders):
    """Run `orders` together until nothing is left, and return their requests."""
    requests = [scheduler.add(order) for order in orders]
    for _ in range(5000):
        if not scheduler.requests:
            return requests
        step(scheduler, runner)
    raise AssertionError("the requests never ended")


def output_of(request):
    return request.tokens[len(request.order.prompt) :]
