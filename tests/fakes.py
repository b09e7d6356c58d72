"""A scheduler with no model behind it."""

import contextlib
import math
import pickle
import zlib
from itertools import count

from actors.config import EngineSettings, ModelInfo
from actors.engine.pacing import Pacer
from actors.engine.plan import RequestResult, StepFuture, StepResult
from actors.protocol import EngineRequest
from actors.worker.batch import PersistentBatch
from benchmarks.scheduling import bare_scheduler, step
from cache.keys import block_keys, root_key


def next_token(context):
    return zlib.crc32(repr(list(context)).encode()) % 50


def repetitive(context):
    """Mostly a cycle, so that drafts are often right and sometimes wrong."""
    return (context[-1] + 1 + (next_token(context) < 8)) % 3


def _prefix(chunk, position):
    return [*chunk.tokens[: position + 1], *chunk.draft][: position + 1]


def continuation(prompt, count, next_token=next_token):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class PagedEcho:
    """Stores each position's whole prefix as its KV, so any mix-up of blocks is caught."""

    next_token = staticmethod(next_token)

    def __init__(self, block_size=16):
        self.size, self.pages, self.computed, self.batch = block_size, {}, 0, PersistentBatch()

    def submit(self, plan):
        plan = pickle.loads(pickle.dumps(plan))  # as another process would get it
        chunks = self.batch.update(plan)
        for _, source, target in plan.kv_operations:
            for offset in range(self.size):
                self.pages[target, offset] = self.pages[source, offset]
        self.batch.append(results := self.step(chunks))
        return StepFuture(lambda: StepResult(results))

    def step(self, chunks):
        for chunk in chunks:
            self.computed += chunk.stop - chunk.start
            for position in range(chunk.start, chunk.stop):
                self.pages[self._slot(chunk, position)] = _prefix(chunk, position)
        for chunk in chunks:
            for position in range(chunk.stop):
                assert self.pages[self._slot(chunk, position)] == _prefix(chunk, position)
        return {c.request_id: self._draw(c) if c.samples else RequestResult() for c in chunks}

    def _draw(self, chunk):
        drawn = [self.next_token(chunk.tokens)]
        while drawn == list(chunk.draft[: len(drawn)]):
            drawn.append(self.next_token([*chunk.tokens, *drawn]))
        return RequestResult(drawn[-1], accepted=len(drawn) - 1)

    def _slot(self, chunk, position):
        return chunk.blocks[position // self.size], position % self.size


class BranchedEcho(PagedEcho):
    """Also keeps each position in windowed layers, and the whole prefix as a recurrent state."""

    def __init__(self, block_size, spec):
        super().__init__(block_size)
        self.spec = spec

    def step(self, chunks):
        size, pages = self.size, self.pages
        for chunk in chunks:
            source, target = chunk.state_blocks
            assert len(target) == self.spec.state_blocks
            for part, block in enumerate(target):
                if chunk.start:
                    assert pages[source[part], 0] == ("state", part, chunk.tokens[: chunk.start])
                pages.update(dict.fromkeys([(block, offset) for offset in range(size)]))
                pages[block, 0] = "state", part, chunk.tokens[: chunk.stop]
            assert len(chunk.window_tables) == self.spec.window_groups
            for group, table in enumerate(chunk.window_tables):
                for at in range(chunk.start, chunk.stop):
                    pages[table[at // size], at % size] = group, _prefix(chunk, at)
        for chunk in chunks:
            for group, table in enumerate(chunk.window_tables):
                for at in range(max(0, chunk.start - self.spec.window_blocks * size), chunk.stop):
                    assert pages[table[at // size], at % size] == (group, _prefix(chunk, at))
        return super().step(chunks)


class Greedy:
    """A real runner, whose last logits are kept."""

    def __init__(self, runner):
        self.runner = runner

    def submit(self, plan):
        chunks, _ = self.runner.apply(plan)
        self.logits = self.runner.logits(chunks) if chunks else []
        tokens = (int(row.argmax()) for row in self.logits)
        results = {c.request_id: RequestResult(next(tokens) if c.samples else None) for c in chunks}
        self.runner.batch.append(results)
        return StepFuture(lambda: StepResult(results))


class Unfinished:
    """A runner whose steps are never done when they are launched, as on a GPU."""

    def __init__(self, runner):
        self._runner = runner

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def submit(self, plan):
        return self._runner.submit(plan)._replace(done=lambda: not plan.scheduled)


class Overlap:
    """In place of `step`, for one scheduler: launches a step, and then commits the one before."""

    flight = None

    def __call__(self, scheduler, runner):
        plan, earlier, self.flight = scheduler.schedule(), self.flight, None
        with contextlib.suppress(MemoryError):
            self.flight = plan, runner.submit(plan)
        outputs = scheduler.commit(earlier[0], earlier[1].result()) if earlier else []
        if not self.flight:
            scheduler.shrink(plan)
        return outputs


class Alternating:
    """A grammar in which even and odd tokens take turns."""

    error = ""

    def allowed(self, output):
        return bytes([0x55 if output and output[-1] % 2 else 0xAA]) * 33

    def forced(self):
        return ()


class Unpaced(Pacer):
    budget = math.inf


def make_scheduler(blocks=64, block_size=16, budget=64, slots=64, shares=None, clock=float, **more):
    limits = {"max_step_tokens": budget, "max_running": slots, "max_model_len": 4096}
    scheduler = bare_scheduler(clock, kv_blocks=blocks, block_size=block_size, **limits | more)
    scheduler.pool._clock = count().__next__
    if shares:  # Without them it keeps any tenant's blocks.
        scheduler.set_shares(shares)
    if "max_step_ms" not in more:
        scheduler.pacer = Unpaced(math.inf, 4096)
    return scheduler


def make_request(name, prompt, max_tokens=4, tenant="acme", block_size=16, model="model", **more):
    root = root_key(fingerprint=model, tenant=tenant, generation="1")
    keys = block_keys(root, prompt, block_size)
    return EngineRequest(name, tenant, list(prompt), root, keys, max_tokens, **more)


def make_model(vocab_size, eos_ids=(), sampling_defaults=None, kv_blocks=999, max_model_len=8192):
    settings = EngineSettings(kv_blocks=kv_blocks, max_model_len=max_model_len)
    return ModelInfo("model", vocab_size, frozenset(eos_ids), sampling_defaults or {}, settings)


def run_all(scheduler, runner, *asked, step=step):
    """Run the requests together until nothing is left, and return their states."""
    requests = [scheduler.add(each) for each in asked]
    for _ in range(5000):
        if not scheduler.requests:
            return requests
        step(scheduler, runner)
    raise AssertionError("the requests never ended")


def output_of(request):
    return request.tokens[len(request.prompt) :]
