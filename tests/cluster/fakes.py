"""Replicas in this process, whose model is a formula."""

import asyncio
from collections import Counter
from types import SimpleNamespace

from actors.protocol import SHARED, EngineError, EngineOutput, Hello, model_of
from cluster.pools.fleet import Fleet, Member
from cluster.routing.inflight import InflightTracker
from cluster.text.tokenizer import Tokenizer
from tests.fakes import next_token


class Formula:
    """An `EngineClient`. It makes `allowance` more tokens, and then waits.

    With an `error`, it gives that instead of waiting. An abort finds `prefilled` tokens computed.
    While `unread` is a list, which gets each delta's queue, it waits for each token to be read.
    """

    def __init__(self, allowance=10**9, error=None, first_id=1000):
        self.requests, self.counts, self.allowance, self.error = [], Counter(), allowance, error
        self.prefilled, self._tasks, self._aborted = 0, set(), set()
        self.unread, self.first_id = None, first_id

    def add(self, request, on_output):
        self.requests.append(request)
        self._tasks.add(task := asyncio.create_task(self._run(request, on_output)))
        lost = EngineOutput.failure(request.id, EngineError("replica", "lost"))
        task.add_done_callback(lambda _: task.cancelled() and on_output(lost))  # as a test ends

    def abort(self, request_id):
        self._aborted.add(request_id)

    async def rpc(self, method, *args):
        return {"describe": self.info, "tokenizer": self.tokenizer}.get(method)

    async def _run(self, request, on_output):
        id, output, sampling = request.id, list(request.output), request.sampling
        seed = [sampling.seed, sampling.choice] if sampling.temperature else []
        self.counts["running"] += 1
        queue = None
        while len(output) < request.max_tokens:
            await asyncio.sleep(0 if self.allowance > 0 else 0.01)
            if id in self._aborted:
                on_output(EngineOutput(id, (), "aborted", 0, self.prefilled))
                break
            if queue and queue.deltas:
                await asyncio.sleep(0.001)
            elif self.allowance > 0:
                self.allowance -= 1
                self.counts["tokens"] += 1
                output.append(self.first_id + next_token(seed + request.prompt + output))
                reason = "length" if len(output) == request.max_tokens else None
                on_output(EngineOutput(id, output[-1:], reason, 0, len(request.prompt)))
                queue = self.unread.pop() if self.unread else None
            elif self.error:
                on_output(EngineOutput.failure(id, EngineError(*self.error)))
                break
        self.counts["running"] -= 1


class FakeFleet(Fleet):
    """The real one, which has already met these replicas, of the shared pool or its prefill one.

    `pools` has any others, each as its `ServedModel` and its replicas.
    """

    def __init__(self, registry, served, replicas, prefill=None, pools=None):
        super().__init__(registry, _read_tokenizer, self._watch_of, self._client_of)
        pools = {SHARED: (served, replicas), f"{SHARED}.prefill": (served, prefill or {})} | (
            pools or {}
        )
        self.engines = {}
        self.follow({name: len(engines) for name, (_, engines) in pools.items()})
        for name, (model, engines) in pools.items():
            self.launch(name, model.info, model.tokenizer, engines)
            pool, self._known[model_of(name)].latest = self.pools[name], model
            for id, engine in engines.items():
                tracker, shares = InflightTracker(id, 999), registry.shares(name)
                pool.add(Member(engine.info, model, tracker, pool, engine, shares))

    def launch(self, pool, info, tokenizer, engines):
        """Add replicas, which the next `follow` meets. `tokenizer` is one, or its files."""
        if pool not in self.targets:
            self.follow(self.targets | {pool: len(engines)})
        source = self.registry.models[model_of(pool)].source
        for id, engine in engines.items():
            engine.address, engine.tokenizer, self.engines[id] = id, tokenizer, engine
            engine.info = SimpleNamespace(id=id, source=source, model=info)
            self.pools[pool].watch.live[id] = Hello(0, id, "")

    def _watch_of(self, pool):
        return SimpleNamespace(live={}, stop=list)

    def _client_of(self, address):
        return self.engines[address]


def _read_tokenizer(files, *args, **options):
    return files if isinstance(files, Tokenizer) else Tokenizer(files, *args, **options)
