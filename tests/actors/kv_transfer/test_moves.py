"""Every way that KV leaves the device and comes back: a tiny model, real threads, no Ray."""

import asyncio
import errno
import math
import random
import threading
from itertools import count

import pytest
import torch

from actors.config import EngineSettings
from actors.kv_transfer import loader
from actors.kv_transfer.handover import hand_over, warm_up
from actors.kv_transfer.loader import Rate
from actors.protocol import Peer, SamplingParams
from actors.worker.loading import load
from cache.shares import ACTIVE_SECONDS, Share
from cache.stores import sweep, tenant_folders
from cache.tiers import DEVICE, DISK, HOST
from tests import replicas
from tests.fakes import Unpaced, make_request
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.anyio
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
SHARES = {"acme": Share(), "other": Share()}
_ids = count()


def document(seed, blocks=6):
    return random.Random(seed).choices(range(3, 257), k=16 * blocks + 1)


class Replica(replicas.Replica):
    """Eight blocks on the device, and as many as asked below it."""

    def __init__(self, model, device, folder, host=0, disk=0, blocks=8, load=load):
        settings = EngineSettings(device=device, dtype="float32", kv_blocks=blocks, threads=1)
        # Speculation depends on timing, and these tests count outputs.
        steps = {"max_step_tokens": 64, "speculation": False}
        super().__init__(*load(model, settings), folder, host, disk, **steps)
        self.scheduler.pacer = Unpaced(math.inf, 4096)

    async def run(self, prompt, tenant="acme", **more):
        """The greedy output, and the cached tokens."""
        order = make_request(str(next(_ids)), prompt, 8, tenant, sampling=SamplingParams(0), **more)
        outputs = await self.outputs(order)
        return [token for each in outputs for token in each.token_ids], outputs[-1].cached_tokens

    async def tiers(self, prompt, tenant="acme"):
        return (await self.offloader.locate([make_request("", prompt, 1, tenant).keys]))[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
async def start(request, model, tmp_path, monkeypatch):
    monkeypatch.setattr(Rate, "beats", lambda *_: True)  # A tiny model computes too fast to lose.
    started = []

    async def start(model=model, **sizes):
        started.append(Replica(model, request.param, tmp_path / "blocks", **sizes))
        await started[-1].offloader.set_shares(SHARES)
        return started[-1]

    yield start
    for replica in started:
        replica.stop()


async def push_down(replica):
    """Run the first document, then push it off the device. Returns its cold output."""
    output, _ = await replica.run(document(0))
    await replica.run(document(1, 7))
    return output


def files(tmp_path):
    return sorted(tmp_path.glob("blocks/*/*/*.*/*"))


@pytest.mark.parametrize(
    ("sizes", "tiers"),
    [
        ({"host": 20}, [HOST] * 6),
        ({"disk": 20}, [DISK] * 6),
        ({"host": 2, "disk": 20}, [HOST] * 2 + [DISK] * 4),
    ],
)
async def test_evicted_blocks_come_back_and_only_for_their_tenant(start, sizes, tiers):
    replica = await start(**sizes)
    cold = await push_down(replica)
    assert await replica.tiers(document(0)) == tiers
    assert await replica.tiers(document(0), "other") == []
    assert await replica.run(document(0)) == (cold, 96)
    assert await replica.tiers(document(0)) == [DEVICE] * 6
    assert await replica.run(document(0), "other") == (cold, 0)


async def test_a_slow_offload_still_stores_what_the_block_held_before_it_was_reused(start):
    replica, go_on = await start(host=20), threading.Event()
    cold, _ = await replica.run(document(0))
    replica.offloader._submit(lambda: go_on.wait(30))
    await replica.run(document(1, 7))
    go_on.set()
    await replica.tiers(document(0))
    assert await replica.run(document(0)) == (cold, 96)


@pytest.mark.parametrize("harm", ["torn", "flipped", "foreign", "missing"])
async def test_a_bad_file_is_a_miss_that_takes_its_descendants(start, tmp_path, harm):
    replica = await start(disk=20)
    cold, keys = await push_down(replica), make_request("", document(0)).keys
    await replica.tiers(document(0))
    third, fourth = (next(f for f in files(tmp_path) if f.name == k.hex()) for k in keys[2:4])
    data = third.read_bytes()
    harmed = {"torn": data[:99], "flipped": data[:-1] + bytes([data[-1] ^ 1])}
    third.write_bytes(harmed.get(harm) or fourth.read_bytes())
    if harm == "missing":
        third.unlink()
    assert await replica.run(document(0)) == (cold, 32)
    assert not fourth.exists()


async def test_blocks_that_there_is_no_memory_to_copy_are_misses(start, monkeypatch):
    replica = await start(host=20)
    monkeypatch.setattr(replica.copier, "_row", lambda: torch.empty(2**60, dtype=torch.uint8))
    cold = await push_down(replica)
    assert await replica.offloader.export(make_request("", document(1, 7)).keys, 0) == []
    assert await replica.run(document(0)) == (cold, 0)


async def test_a_full_disk_is_a_miss(start, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    replica = await start(disk=20)
    monkeypatch.setattr("cache.stores.header_for", full)
    cold = await push_down(replica)
    assert (await replica.tiers(document(0)), files(tmp_path)) == ([], [])
    assert await replica.run(document(0)) == (cold, 0)


async def test_the_disk_tier_is_private_and_is_found_again_by_the_next_replica(start, tmp_path):
    idle, replica = await start(disk=30), await start(host=6, disk=30)
    cold = await push_down(replica)
    await replica.offloader.persist()
    idle.stop()
    await asyncio.sleep(0.02)  # so that the file system can tell which slot was closed last
    replica.stop()
    assert {path.stat().st_mode & 0o077 for path in [tmp_path / "blocks", *files(tmp_path)]} == {0}
    (files(tmp_path)[0].parent / "litter").write_bytes(b"WFKV")
    successor = await start(disk=30)
    assert await successor.tiers(document(1, 7)) == [DISK] * 7
    assert await successor.run(document(0)) == (cold, 96)
    sweep(tenant_folders(tmp_path / "blocks"), keep={("acme", "another generation")})
    assert files(tmp_path) == []


async def test_tiers_keep_to_their_sizes_and_to_the_tenants_shares(start, tmp_path):
    replica = await start(host=16, disk=24)
    await replica.run(document(0), "other")
    for seed in range(1, 81):  # ten times all three tiers
        await replica.run(document(seed))
        await replica.tiers(document(seed))
        host = replica.offloader.tiers.lower[0].store._blocks
        assert (len(host) <= 16, len(files(tmp_path)) <= 24) == (True, True)
    assert (len(host), len(files(tmp_path))) == (16, 24)
    assert (await replica.run(document(0), "other"))[1] == 96


@pytest.mark.parametrize("terms", [Share(generation="new"), Share(cap=0), None])
async def test_a_purge_or_no_cache_or_a_deletion_empties_every_tier(start, tmp_path, terms):
    replica = await start(host=3, disk=20)
    await push_down(replica)
    await replica.offloader.set_shares({"acme": terms} if terms else {})
    assert (replica.offloader.tiers.best, files(tmp_path)) == ({}, [])


async def test_blocks_are_pulled_from_any_of_a_peers_tiers(start):
    warm, replica, peer = await start(host=2, disk=20), await start(), Peer("warm", 6)
    cold, _ = await warm.run(document(0))
    await warm.run(document(1, 4))
    assert set(await warm.tiers(document(0))) == {DEVICE, HOST, DISK}
    replica.peer = warm.offloader
    assert await replica.run(document(0), "other", peer=peer) == (cold, 0)
    assert await replica.run(document(0), peer=peer) == (cold, 96)


async def test_a_slow_peer_costs_a_bounded_wait_and_its_late_data_is_dropped(start, monkeypatch):
    monkeypatch.setattr(loader, "PEER_SECONDS", (0.05, 0.05))
    warm, replica, answer = await start(), await start(), asyncio.Event()
    cold, _ = await warm.run(document(0))

    class Slow:
        async def export(self, keys, start):
            await answer.wait()
            raise AssertionError("the call should have been cancelled")

    replica.peer = Slow()
    assert await replica.run(document(0), peer=Peer("slow", 6, prefilled=True)) == (cold, 0)
    answer.set()
    assert await replica.run(document(0)) == (cold, 96)


async def test_a_new_replica_takes_the_hottest_and_a_leaving_one_passes_them_on(start):
    old, new, heir = await start(blocks=32), await start(blocks=16), await start(blocks=16)
    await old.run(document(9), "other")
    outputs = [(await old.run(document(seed)))[0] for seed in range(3)]
    await warm_up(new.offloader, [old.offloader], "acme", 12)
    assert [len(await new.tiers(document(seed))) for seed in range(3)] == [0, 6, 6]
    await heir.run(document(5))
    await hand_over(new.offloader, [heir.offloader], 16)
    assert [len(await heir.tiers(document(seed))) for seed in (5, 2, 1)] == [6, 6, 4]
    assert await heir.run(document(2)) == (outputs[2], 96)


def test_fetching_is_chosen_by_its_measured_rate_and_is_tried_again_later():
    rate = Rate()
    assert rate.beats(10, seconds=0.001)
    rate.observe(10, seconds=1.0)
    assert (rate.beats(10, seconds=2), rate.beats(10, seconds=0.5)) == (True, False)
    assert any(rate.beats(10, seconds=0.5) for _ in range(10))


async def test_a_request_that_waits_for_room_still_gets_its_blocks_and_their_ttl(start):
    replica = await start(host=30)
    cold, _ = await replica.run(document(0), keep_seconds=10**9)
    await replica.run(document(1, 7))
    replica.engine.add(make_request("hog", document(1, 7), 8))
    replica.engine.add(make_request("late", document(0), 8, sampling=SamplingParams(0)))
    updates = [
        u for u in [await replica.updates.get() for _ in range(16)] if u.request_id == "late"
    ]
    assert ([update.token_ids[0] for update in updates], updates[0].cached_tokens) == (cold, 96)
    assert (await replica.offloader.hottest(None, 8))[0].priority > 10**9


async def test_a_document_is_handed_over_at_its_own_priority_and_past_a_dead_heir(start):
    class Dead:
        async def insert(self, *_):
            raise TimeoutError

    leaving, heir = await start(), await start()
    await leaving.run(document(0, 5), keep_seconds=10**9)
    await leaving.run(document(0, 5) + [7] * 16)
    await heir.run(document(1, 7))
    await hand_over(leaving.offloader, [Dead(), Dead(), heir.offloader, Dead()], 8)
    assert len(await heir.tiers(document(0, 5))) == 5


async def test_a_tenant_that_is_only_handed_over_becomes_idle_too(start):
    leaving, heir = await start(), await start()
    await leaving.run(document(0, 4))
    await hand_over(leaving.offloader, [heir.offloader], 8)
    accounts, now = heir.scheduler.pool.accounts, heir.scheduler.clock()
    assert accounts.spare("other", 4, 0) == 0
    accounts.touch("other", now + ACTIVE_SECONDS)
    assert accounts.spare("other", 4, 0) == 4


async def test_a_model_replaced_under_the_same_name_hits_nothing_on_the_kept_disk(start, tmp_path):
    answers = []
    for seed in 1, 2, 1:
        replica = await start(save_tiny_model(tmp_path / "model", seed=seed), disk=30)
        answers.append(await replica.run(document(0), model=replica.info.fingerprint))
        await replica.offloader.persist()
        replica.stop()
    assert [cached for _, cached in answers] == [0, 0, 96]
    assert answers[0][0] == answers[2][0] != answers[1][0]


async def test_host_memory_is_used_again_once_its_block_has_left_the_tier(start):
    replica = await start(host=8)
    before = len(replica.copier._free)
    for seed in range(9):
        await replica.run(document(seed))
        await replica.tiers(document(seed))
    assert before - len(replica.copier._free) == len(replica.offloader.tiers.lower[0].entries) == 8


async def test_blocks_that_there_is_no_memory_to_bring_back_are_computed(start, monkeypatch):
    replica, heir = await start(host=20), await start()
    cold = await push_down(replica)
    for each in replica, heir:
        monkeypatch.setattr(each.copier, "write", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert await replica.run(document(0)) == (cold, 0)
    await hand_over(replica.offloader, [heir.offloader], 8)
    assert (await heir.tiers(document(0)), heir.scheduler.pool.held) == ([], 0)
