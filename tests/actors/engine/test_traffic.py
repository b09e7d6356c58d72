"""Arrivals, cancellations, purges and up to two steps in flight, on a pool far too small."""

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from actors.engine.plan import RequestResult, StepResult
from cache.checkpoints import KVCacheSpec
from cache.shares import Share
from tests.fakes import (
    BranchedEcho,
    continuation,
    make_request,
    make_scheduler,
    next_token,
    repetitive,
    run_all,
)

BLOCKS, SLOTS, BUDGET = 10, 4, 7
SPECS = [KVCacheSpec(), KVCacheSpec(2, 1), KVCacheSpec(0, 0, 2), KVCacheSpec(1, 2, 1)]
tenants = st.sampled_from("abc")


class Traffic(RuleBasedStateMachine):
    scheduler = None

    @initialize(
        overlap=st.booleans(),
        spec=st.sampled_from(SPECS),
        scheduling=st.sampled_from(["fair", "fair", "fcfs"]),
        capacity_policy=st.sampled_from(["max_utilization"] * 2 + ["guaranteed_no_evict"]),
        speculation=st.sampled_from([False, "auto", "ngram"]),
    )
    def start(self, overlap, spec, **policies):
        self.overlap, self.ended = overlap, set()
        self.shares = dict.fromkeys("abc", Share())
        self.scheduler = make_scheduler(
            spec.blocks_to_run(BLOCKS), 2, BUDGET, SLOTS, self.shares, spec=spec, **policies
        )
        self.model, self.plans, self.requests, self.streams = BranchedEcho(2, spec), [], [], {}
        self.model.next_token = repetitive if policies["speculation"] else next_token
        self.published, self.parents = set(), {}

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=12),
        max_tokens=st.integers(1, 12),
        tenant=tenants,
        tier=st.integers(0, 2),
        copies=st.integers(1, 3),
    )
    def arrive(self, prompt, max_tokens, tenant, tier, copies):
        terms = {"service_tier": tier, "generation": self.shares[tenant].generation}
        for _ in range(copies):
            order = make_request(str(len(self.requests)), prompt, max_tokens, tenant, 2, **terms)
            self.requests.append(self.scheduler.add(order))
            self.streams[order.id] = []

    @rule(number=st.integers(0, 12), only_if_unstarted=st.booleans())
    def cancel(self, number, only_if_unstarted):
        if only_if_unstarted and number < len(self.requests):
            self.requests[number].queue_seconds = 0
        self.scheduler.expire() if only_if_unstarted else self.scheduler.abort(str(number))

    @rule(
        tenant=tenants,
        weight=st.sampled_from([0.01, 1, 3]),
        cap=st.sampled_from([0, 0.3, 1]),
        generation=st.sampled_from(["", "", "new"]),
    )
    def change_terms(self, tenant, **terms):
        self.shares[tenant] = Share(**terms)
        self.scheduler.set_shares(self.shares)

    @precondition(lambda self: len(self.plans) <= self.overlap)
    @rule()
    def schedule(self):
        before = set(self.scheduler.running)
        flying = {request for request in before if request.in_flight}
        self.plans.append(self.scheduler.schedule())
        assert sum(c.stop - c.start for c in self.plans[-1].scheduled) <= BUDGET
        never_preempts = self.scheduler.config.capacity_policy == "guaranteed_no_evict"
        assert (before if never_preempts else flying) <= self.scheduler.running

    @precondition(lambda self: self.plans)
    @rule()
    def commit(self):
        plan = self.plans.pop(0)
        self.take(plan, self.model.submit(plan).result())

    @precondition(lambda self: len(self.plans) == 1 and self.plans[0].tokens > 1)
    @rule(for_memory=st.booleans())
    def fail(self, for_memory):
        """After the step has changed the states."""
        chunks = self.model.batch.update(plan := self.plans.pop())
        results = self.model.step(chunks)
        if for_memory:
            self.scheduler.shrink(plan)
            return
        for chunk in chunks:
            if chunk.state_blocks[1] and chunk.state_blocks[0] == chunk.state_blocks[1]:
                results[chunk.request_id] = RequestResult(void=True)
        self.model.batch.append(results)
        self.take(plan, StepResult(results))

    def take(self, plan, result):
        for update in self.scheduler.commit(plan, result):
            assert update.request_id not in self.ended
            self.ended |= {update.request_id} if update.finish_reason else set()
            self.streams[update.request_id] += update.token_ids

    @rule(steps=st.integers(1, 6))
    def advance(self, steps):
        for _ in range(steps):
            while len(self.plans) > self.overlap:
                self.commit()
            self.schedule()

    @invariant()
    def only_running_requests_hold_blocks(self):
        holders, pool = {r for r in self.requests if r.blocks}, self.scheduler.pool
        assert holders == self.scheduler.running
        assert len(holders) <= SLOTS
        tables = [(r.blocks, r.state.blocks, r.spare.blocks, *r.windows.values()) for r in holders]
        assert pool.held == len({block for own in tables for table in own for block in table})
        assert sum(map(pool.accounts.usage, "abc")) == pool.held + pool.cached

    @invariant()
    def a_step_in_flight_has_its_blocks_and_stays_within_the_limits(self):
        for each in (each for plan in self.plans for each in plan.scheduled):
            request = self.scheduler.requests[each.id]
            assert each.stop <= min(2 * len(request.blocks), request.longest - 1)

    @invariant()
    def nothing_is_cached_past_a_cap(self):
        accounts = self.scheduler.pool.accounts
        assert all(not accounts.evictable(t) or accounts.usage(t) <= accounts.cap(t) for t in "abc")

    @invariant()
    def published_prefixes_have_no_holes(self):
        for event in self.scheduler.pool.take_events():
            if event.entry.depth:
                self.parents[event.entry.key] = event.entry.parent
            assert event.stored != (event.entry.key in self.published)
            self.published ^= {event.entry.key}
        assert all(self.parents.get(key, key) in self.published for key in self.published)

    def teardown(self):
        if not self.scheduler:
            return
        for _ in range(30 * len(self.requests) + 1):
            self.advance(1 if self.scheduler.requests else 0)
        self.advance(1)
        while self.plans:
            self.commit()
        assert not self.scheduler.requests
        assert self.ended == set(self.streams)
        for request in self.requests:
            order, stream = request, self.streams[request.id]
            assert stream == continuation(order.prompt, len(stream), self.model.next_token)
            if request.finish_reason not in ("aborted", "error"):
                assert len(stream) == min(order.max_tokens, 2 * BLOCKS + 1 - len(order.prompt))
        # Nothing leaked: one request can take every block, and then a batch every slot.
        (whole,) = run_all(self.scheduler, self.model, make_request("all", [7], 99, "z", 2))
        assert len(whole.tokens) == 2 * BLOCKS + 1
        self.scheduler.set_shares({})
        for number in range(SLOTS):
            self.scheduler.add(make_request(f"last {number}", [7], 1, "z", 2))
        fitting = self.scheduler.pool.total // self.scheduler.kv.spec.blocks_to_run(1)
        assert len(self.scheduler.schedule().scheduled) >= min(SLOTS, fitting)


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(
    max_examples=200, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
)
