from cache.blocks import BlockEvent, BlockPool


def cache(pool, *keys):
    table = []
    assert pool.grow("acme", table, len(keys))
    for index, key in enumerate(keys):
        pool.publish("acme", table, index, key)
    pool.release("acme", table)


def test_eviction_takes_the_leaves_of_the_least_recently_used_prefix():
    pool = BlockPool(5)
    cache(pool, b"a", b"ab")
    cache(pool, b"x", b"xy", b"xyz")
    table = []
    pool.grow("acme", table, 2, pool.match([b"a", b"ab"]))
    pool.release("acme", table)
    pool.take_events()
    pool.grow("acme", table, 2)
    assert pool.take_events() == [BlockEvent("acme", key, False) for key in (b"xyz", b"xy")]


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
