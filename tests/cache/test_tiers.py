import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cache.blocks import BlockPool
from cache.keys import NO_PARENT, block_keys
from cache.sealing import HEADER_BYTES, BadBlockError, read_header, seal, unseal
from cache.shares import Share
from cache.stores import MemoryStore
from cache.tiers import DISK, HOST, Tiers

KEY = bytes(range(16))
FORMAT_1 = bytes.fromhex(
    "57464b5601000000000102030405060708090a0b0c0d0e0f00000000000000000000000000000000"
    "000000000200000000000000177429486b76"
)


def test_format_1_is_read_and_another_version_is_named():
    assert read_header(FORMAT_1) == (KEY, NO_PARENT, 0, 2)
    assert unseal(FORMAT_1, KEY, 2) == b"kv"
    with pytest.raises(BadBlockError, match="format version 2"):
        unseal(FORMAT_1[:4] + b"\2" + FORMAT_1[5:], KEY, 2)


def test_a_change_to_any_byte_is_noticed():
    for index, byte in enumerate(FORMAT_1):
        with pytest.raises(BadBlockError):
            unseal(FORMAT_1[:index] + bytes([byte ^ 1]) + FORMAT_1[index + 1 :], KEY, 2)


uses = st.tuples(
    st.sampled_from("ab"),
    st.lists(st.integers(0, 1), min_size=1, max_size=4),
    st.sampled_from([0, 0, 50]),  # seconds to keep
    st.sampled_from([False] * 5 + [True]),  # whether the offload is lost
    st.sampled_from([1, 1, 1, 0.5, 0]),  # the tenant's cap
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(uses, min_size=10, max_size=40))
def test_the_tiers_together_never_have_a_hole_and_the_listings_say_what_they_have(traffic):
    now, listed, parents = 0, {}, {}
    pool, sizes = BlockPool(5, lambda: now), {HOST: 3, DISK: 4}
    tiers = Tiers(1, {tier: (MemoryStore(), n * (HEADER_BYTES + 1)) for tier, n in sizes.items()})
    for tenant, tokens, keep, lost, cap in traffic:
        now += 1
        pool.shares[tenant] = Share(cap=cap)
        tiers.set_shares(pool.shares)
        keys, table = block_keys(tenant.encode(), tokens, 1), []
        parents.update(zip(keys[1:], keys, strict=False))
        matched = pool.match(keys)
        pool.grow(tenant, table, len(keys), matched)
        pool.came_back(matched)
        for index in range(len(matched), len(keys)):
            pool.publish(tenant, table, index, keys[index])
        pool.release(tenant, table, keep)
        for entry, stored, left in pool.take_events():
            sealed = seal(entry.key, entry.parent, entry.depth, memoryview(b"x"))
            if stored:
                tiers.stored(entry)
            else:
                tiers.evicted(entry, None if lost or left is None else sealed)
        listed.update((key, tier) for _, key, tier in tiers.take_listings())
        assert {key: tier for key, tier in listed.items() if tier is not None} == tiers.best
        assert all(parents.get(key, key) in tiers.best for key in tiers.best)
        for tier in tiers.lower:
            assert tier.store._blocks.keys() == tier.entries.keys() <= tiers.best.keys()
            assert len(tier.entries) <= sizes[tier.number]
            assert tier.accounts.usage(tenant) <= cap * tier.total
