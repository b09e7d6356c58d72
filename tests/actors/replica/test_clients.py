"""One suite for an engine in this process and for one in its own, over the link."""

import asyncio
import subprocess
import sys

import psutil
import pytest

from actors.config import EngineSettings, ModelSource
from actors.protocol import ReplicaInfo, ReplicaLostError, SamplingParams
from actors.replica.async_engine import AsyncEngine
from actors.replica.launch import EngineProcess, EngineSpec, own_engine
from actors.replica.link_client import LinkClient
from actors.worker.loading import load
from cache.chains import Chain
from cache.shares import Share
from cache.tiers import Tiers
from tests.fakes import make_request

pytestmark = pytest.mark.anyio

SETTINGS = EngineSettings(device="cpu", kv_blocks=512, threads=1)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=["here", "in its own process"])
async def client(request, tiny_model):
    source = ModelSource(str(tiny_model))
    if request.param == "here":
        runner, model = load(tiny_model, SETTINGS)
        info, tiers = (
            ReplicaInfo("r", "", 0, 0, source, model),
            Tiers(runner.copier.block_bytes, {}),
        )
        yield (engine := AsyncEngine(info, runner, tiers, dict))
        engine.core.stop()
    else:
        hello = await (process := EngineProcess()).start(
            EngineSpec(source, SETTINGS, "127.0.0.1", "r")
        )
        yield (client := LinkClient(hello.address))
        client.close()
        process.kill()


async def run(client, request, after_first=None):
    outputs, seen = asyncio.Queue(), []
    client.add(request, outputs.put_nowait)
    while not (seen and seen[-1].finish_reason):
        seen.append(await outputs.get())
        if len(seen) == 1 and after_first:
            await after_first()
    return [token for output in seen for token in output.token_ids], seen


async def test_a_request_gets_its_tokens_and_logprobs_and_is_then_warm(client):
    sampling = SamplingParams(seed=2**64 - 1, logit_bias={5: 1.5}, logprobs=2)
    cold, _ = await run(client, make_request("cold", range(40), 9, sampling=sampling))
    warm, outputs = await run(client, make_request("warm", range(40), 9, sampling=sampling))
    assert (warm, len(warm), outputs[-1].cached_tokens) == (cold, 9, 39)
    assert [score.token for output in outputs for score in output.logprobs] == warm


async def test_a_request_is_listed_and_can_be_cancelled_or_aborted(client):
    async def cancel():
        assert [(row["id"], row["replica"]) for row in await client.rpc("running")] == [("p", "r")]
        assert (await client.rpc("cancel", "other"), await client.rpc("cancel", "p")) == (
            False,
            True,
        )

    async def abort():
        client.abort("a")

    _, outputs = await run(client, make_request("p-0-try", [1], 8000), cancel)
    assert outputs[-1].error[:2] == ("request", "cancelled")
    _, outputs = await run(client, make_request("a", [2], 8000), abort)
    assert (outputs[-1].finish_reason, await client.rpc("running")) == ("aborted", [])


async def test_blocks_are_exported_and_taken_in_again(client):
    request = make_request("a", range(100, 165), 1)
    await run(client, request)
    blocks = await client.rpc("export", request.keys, 0)
    for generation in "purged", "":
        await client.rpc("set_shares", {"acme": Share(generation=generation)})
    assert await client.rpc("locate", [request.keys]) == [[]]
    assert await client.rpc("insert", Chain("acme", "", request.keys), 0, blocks) == 4
    assert await client.rpc("locate", [request.keys]) == [[0] * 4]


async def test_an_engine_that_is_killed_is_lost_at_once(tiny_model):
    spec = EngineSpec(ModelSource(str(tiny_model)), SETTINGS, "127.0.0.1")
    client = LinkClient((await (process := EngineProcess()).start(spec)).address)
    _, outputs = await run(
        client, make_request("a", [1], 8000), lambda: asyncio.to_thread(process.kill)
    )
    assert outputs[-1].error[:2] == ("replica", "lost")
    with pytest.raises(ReplicaLostError):
        await client.rpc("describe")


def test_an_engine_sees_the_gpus_that_ray_names_after_its_early_start(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    early = own_engine()
    assert own_engine() is early
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    engine = own_engine()
    engine.kill()
    assert (early.process.returncode, engine.gpus) == (-9, "2,3")


def test_an_engine_ends_when_its_replica_is_killed():
    script = (
        "import os; from actors.replica.launch import EngineProcess; e = EngineProcess();"
        "print(e.process.pid, flush=True); os.kill(os.getpid(), 9)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as replica:
        engine = psutil.Process(int(replica.stdout.readline()))
        assert replica.stdout.read() == b""  # which the engine has open for as long as it lives
    assert not psutil.wait_procs([engine], 30)[1] or engine.status() == psutil.STATUS_ZOMBIE
