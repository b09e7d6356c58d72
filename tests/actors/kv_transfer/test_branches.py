"""Windows and recurrent states of real models, when a move or a step goes wrong."""

import asyncio
import random
from functools import cache
from itertools import count

import pytest

from actors.config import EngineSettings
from actors.kv_transfer import loader
from actors.kv_transfer.handover import hand_over
from actors.protocol import Peer, ReplicaLostError, SamplingParams
from actors.worker.loading import load
from cache.shares import Share
from tests.architectures import ARCHITECTURES
from tests.fakes import Overlap, make_request, make_scheduler, output_of, run_all
from tests.replicas import Replica
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.anyio
BLOCK = 8
_ids = map(str, count())


def request_for(length, seed=0, **more):
    prompt = random.Random(seed).choices(range(3, 250), k=length)
    return make_request(next(_ids), prompt, 6, block_size=BLOCK, sampling=SamplingParams(0), **more)


async def ask(replica, *shape, **more):
    """The greedy output, and the cached tokens."""
    outputs = await replica.outputs(request_for(*shape, **more))
    return [token for each in outputs for token in each.token_ids], outputs[-1].cached_tokens


async def held(replica):
    return await asyncio.wrap_future(replica.engine.ask(lambda: replica.scheduler.pool.held))


@pytest.fixture(scope="module", params=["gpt-oss", "qwen3.5"])
def runners(request, tmp_path_factory):
    family, overrides = ARCHITECTURES[request.param]
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), family, **overrides)
    settings = EngineSettings(device="cpu", threads=1, block_size=BLOCK, kv_blocks=200)
    return cache(lambda _: load(folder, settings))


@pytest.fixture
async def start(runners, tmp_path, monkeypatch):
    monkeypatch.setattr(loader.Rate, "beats", lambda *_: True)  # A tiny model computes too fast.
    monkeypatch.setattr(loader, "PEER_SECONDS", (60, 60))
    started = []

    async def start(**tiers):
        started.append(Replica(*runners(len(started)), tmp_path, **tiers))
        await started[-1].offloader.set_shares({"acme": Share()})
        return started[-1]

    yield start
    for replica in started:
        replica.stop()


async def offer(source, length):
    """The source's cold output, its blocks, and what a request is told of them."""
    cold, _ = await ask(source, length)
    blocks = source.info.cache.prompt_blocks(length, BLOCK)
    await source.offloader.locate([])
    return cold, await source.as_peer(), Peer("source", blocks)


@pytest.mark.parametrize("harm", ["gone", "damaged", "lost", "silent"])
async def test_a_failed_pull_falls_back_on_an_earlier_checkpoint_in_the_tiers(
    start, harm, monkeypatch
):
    source, replica = await start(), await start(host=500)
    cold, sealed, peer = await offer(source, 130)
    await ask(replica, 50)
    await replica.evict_all()
    spec, export = source.info.cache, sealed.export
    last = spec.branches[-1].last(request_for(130).keys[peer.blocks - 1])

    async def failing(keys, start):
        if harm == "lost":
            raise ReplicaLostError("it was closed")
        return await (asyncio.Future() if harm == "silent" else export(keys, start))

    if harm == "silent":
        monkeypatch.setattr(loader, "PEER_SECONDS", (0.01, 0.01))
    sealed[last] = sealed[last][:-1] + bytes([sealed[last][-1] ^ 1])
    if harm == "gone":
        del sealed[last]
    sealed.export, replica.peer = failing, sealed
    assert await ask(replica, 130, peer=peer) == (cold, spec.prompt_blocks(50, BLOCK) * BLOCK)
    assert await held(replica) == 0


async def test_a_bad_file_in_a_checkpoint_is_a_miss_that_waits_for_no_peer(start, tmp_path):
    replica = await start(disk=500)
    cold, replica.peer, peer = await offer(replica, 130)
    await replica.evict_all()
    last = replica.info.cache.branches[-1].last(request_for(130).keys[peer.blocks - 1])
    (file,) = tmp_path.rglob(last.hex())
    file.write_bytes(file.read_bytes()[:-1])
    replica.peer.export = lambda *_: asyncio.Future()
    assert await ask(replica, 130, peer=peer) == (cold, 0)
    assert await held(replica) == 0


@pytest.mark.parametrize("how", ["aborted", "preempted"])
async def test_a_request_that_loses_its_places_during_a_pull_publishes_none_of_them(start, how):
    source, replica = await start(), await start()
    cold, sealed, peer = await offer(source, 130)
    asked, answer, export = asyncio.Event(), asyncio.Event(), sealed.export

    async def slow(keys, start):
        asked.set()
        await answer.wait()
        return await export(keys, start)

    sealed.export, replica.peer, scheduler = slow, sealed, replica.scheduler
    running = asyncio.ensure_future(replica.outputs(request := request_for(130, peer=peer)))
    await asked.wait()
    state = scheduler.requests[request.id]
    end = (
        (lambda: scheduler.abort(request.id))
        if how == "aborted"
        else lambda: scheduler.restart(state)
    )
    loading = state.kv_loading
    await asyncio.wrap_future(replica.engine.ask(end))
    assert (await held(replica), scheduler.pool.cached) == (0, 0)
    answer.set()
    await asyncio.wrap_future(loading)
    tokens = [token for each in await running for token in each.token_ids]
    assert tokens == ([] if how == "aborted" else cold)
    assert (await ask(replica, 130))[0] == cold
    assert await held(replica) == 0


async def test_a_leaving_replica_hands_each_prefix_over_with_all_that_resuming_takes(start):
    leaving, *heirs = [await start() for _ in range(3)]
    prompts = [(length, seed) for seed, length in enumerate([20, 26, 34, 34, 42, 42, 100, 100])]
    cold = [(await ask(leaving, *prompt))[0] for prompt in prompts]
    await hand_over(leaving.offloader, [heir.offloader for heir in heirs], 1000)
    for prompt, output in zip(prompts, cold, strict=True):
        warm = leaving.info.cache.prompt_blocks(prompt[0], BLOCK) * BLOCK
        answers = [await ask(heir, *prompt) for heir in heirs]
        assert (output, warm) in answers


@pytest.mark.parametrize("error", [ValueError, MemoryError])
@pytest.mark.parametrize("at", [41, 43])  # the first of a block, and one that works in place
def test_a_step_that_fails_after_its_forward_pass_changes_no_other_answer(
    runners, error, at, monkeypatch
):
    (runner, info), failures = runners(0), []

    def outputs():
        scheduler = make_scheduler(200, BLOCK, budget=128, spec=info.cache)
        asked = [request_for(39, seed) for seed in range(2)]
        return list(map(output_of, run_all(scheduler, runner, *asked, step=Overlap())))

    def fail(logits, chunks, fed):
        if not failures and any(chunk.stop == at for chunk in chunks):
            failures.append(error)
            raise error

    expected = outputs()
    monkeypatch.setattr(runner.sampler, "processors", [*runner.sampler.processors, fail])
    assert (outputs(), failures) == (expected, [error])
