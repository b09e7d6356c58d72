from itertools import count

from cache.blocks import BlockPool


def cache(pool, *keys):
    table = []
    assert pool.grow("acme", table, len(keys))
    for index, key in enumerate(keys):
        pool.publish("acme", table, index, key)
    pool.release("acme", table)


def test_eviction_takes_the_leaves_of_the_least_recently_used_prefix():
    pool = BlockPool(5, count().__next__)
    cache(pool, b"a", b"ab")
    cache(pool, b"x", b"xy", b"xyz")
    table = []
    pool.grow("acme", table, 2, pool.match([b"a", b"ab"]))
    pool.release("acme", table)
    pool.take_events()
    pool.grow("acme", table, 2)
    assert [event.entry.key for event in pool.take_events()] == [b"xyz", b"xy"]


def test_a_shared_block_is_held_until_its_last_holder_lets_go():
    pool, first, second = BlockPool(2), [], []
    cache(pool, b"a")
    for table in first, second:
        pool.grow("acme", table, 1, pool.match([b"a"]))
    pool.release("acme", first)
    assert (pool.held, pool.cached) == (1, 0)
    pool.release("acme", second)
    assert (pool.held, pool.cached) == (0, 1)


def test_growth_that_does_not_fit_changes_nothing():
    pool, table = BlockPool(3), []
    cache(pool, b"a", b"ab")
    assert not pool.grow("acme", table, 4, pool.match([b"a"]))
    assert (table, pool.held, len(pool.match([b"a", b"ab"]))) == ([], 0, 2)


def test_a_block_computed_twice_is_kept_once():
    pool = BlockPool(4)
    cache(pool, b"a")
    cache(pool, b"a", b"ab")
    assert pool.cached == 2


class TestRetention:
    def setup_method(self):
        self.now = 0
        self.pool = BlockPool(4, lambda: self.now)

    def use(self, key, keep_seconds=0, tenant="acme"):
        self.now += 1
        table, matched = [], self.pool.match([key])
        assert self.pool.grow(tenant, table, 1, matched)
        self.pool.came_back(matched)
        if not matched:
            self.pool.publish(tenant, table, 0, key)
        self.pool.release(tenant, table, keep_seconds)

    def survives(self, key, strangers, tenant="acme"):
        for _ in range(strangers):
            self.use(str(self.now).encode(), tenant=tenant)
        return bool(self.pool.match([key]))

    def test_a_prefix_that_came_back_outlives_those_seen_once_but_not_forever(self):
        self.survives(b"", 200)
        self.use(b"twice")
        self.use(b"twice")
        self.use(b"once")
        assert (self.survives(b"once", 4), self.survives(b"twice", 0)) == (False, True)
        assert not self.survives(b"twice", 40)

    def test_putting_strangers_back_does_not_lengthen_the_stay_of_what_came_back(self):
        for number in range(200):
            self.use(b"%d" % number, keep_seconds=-100)
        self.use(b"twice")
        self.use(b"twice")
        assert (self.survives(b"twice", 8), self.survives(b"twice", 12)) == (True, False)

    def test_a_ttl_is_a_priority_that_expires(self):
        self.use(b"kept", keep_seconds=100)
        assert (self.survives(b"kept", 90), self.survives(b"kept", 20)) == (True, False)

    def test_a_ttl_pins_nothing_and_holds_only_within_the_tenants_share(self):
        for key in b"a", b"b", b"c", b"d":
            self.use(key, keep_seconds=1000)
        assert not self.survives(b"b", 9, tenant="other")
        assert self.pool.grow("other", [], 4)
