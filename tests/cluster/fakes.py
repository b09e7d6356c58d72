"""Replicas in this process, whose model is a formula."""

import asyncio
from collections import Counter
from types import SimpleNamespace

from actors.protocol import SHARED, EngineError, EngineOutput, Hello
from cluster.pools.fleet import Fleet, Member
from cluster.routing.inflight import InflightTracker
from tests.fakes import next_token


class Formula:
    """An `EngineClient`. It makes `allowance` more tokens, and then waits.

    With an `error`, it gives that instead of waiting. An abort finds `prefilled` tokens computed.
    While `unread` is a list, which gets each delta's queue, it waits for each token to be read.
    """

    def __init__(self, allowance=10**9, error=None):
        self.requests, self.counts, self.allowance, self.error = [], Counter(), allowance, error
        self.prefilled, self._tasks, self._aborted = 0, set(), set()
        self.unread = None

    def add(self, request, on_output):
        self.requests.append(request)
        self._tasks.add(task := asyncio.create_task(self._run(request, on_output)))
        lost = EngineOutput.failure(request.id, EngineError("replica", "lost"))
        task.add_done_callback(lambda _: task.cancelled() and on_output(lost))  # as a test ends

    def abort(self, request_id):
        self._aborted.add(request_id)

    async def rpc(self, method, *args):
        return self.info if method == "describe" else None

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
                output.append(1000 + next_token(seed + request.prompt + output))
                reason = "length" if len(output) == request.max_tokens else None
                on_output(EngineOutput(id, output[-1:], reason, 0, len(request.prompt)))
                queue = self.unread.pop() if self.unread else None
            elif self.error:
                on_output(EngineOutput.failure(id, EngineError(*self.error)))
                break
        self.counts["running"] -= 1


class FakeFleet(Fleet):
    """The real one, which has already met these replicas, of the shared pool or its prefill one."""

    def __init__(self, registry, served, replicas, prefill=None):
        self.engines = {SHARED: replicas, f"{SHARED}.prefill": prefill or {}}
        super().__init__("source", registry, None, self._watch_of, self._client_of)
        self.follow(dict.fromkeys(self.engines, 0) | {k: len(v) for k, v in self.engines.items()})
        for name, engines in self.engines.items():
            pool = self.pools[name]
            for id, engine in engines.items():
                engine.address = id
                engine.info = SimpleNamespace(id=id, source="source", model=served.info)
                tracker, shares = InflightTracker(id, 999), registry.shares(name)
                pool.add(Member(engine.info, served, tracker, pool, engine, shares))

    def _watch_of(self, pool):
        live = {id: Hello(0, id, "") for id in self.engines.get(pool, ())}
        return SimpleNamespace(live=live, stop=list)

    def _client_of(self, address):
        return next(pool[address] for pool in self.engines.values() if address in pool)
