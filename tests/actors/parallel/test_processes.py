"""An engine and its other rank live and die together."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray

from actors.config import EngineSettings, ModelSource
from actors.replica.launch import EngineProcess, EngineSpec
from actors.replica.link_client import LinkClient
from tests.fakes import make_request
from tests.servers import Server, eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.anyio
async def test_a_rank_listens_on_loopback_and_if_frozen_fails_the_engine_and_ends_with_it(
    tiny_model,
):
    settings = EngineSettings(
        device="cpu", kv_blocks=8, threads=1, tensor_parallel=2, step_timeout=1
    )
    spec = EngineSpec(ModelSource(str(tiny_model)), settings, "127.0.0.1")
    client = LinkClient((await (engine := EngineProcess()).start(spec)).address)
    try:
        ranks = [psutil.Process(pid) for pid in (await client.rpc("describe")).rank_pids]
        assert {c.laddr.ip for rank in ranks for c in rank.net_connections()} == {"127.0.0.1"}
        ranks[1].suspend()
        client.add(make_request("a", [1]), lambda _: None)
        with pytest.raises(Exception, match="a step has been running"):
            while True:
                await client.rpc("check_health")
                await asyncio.sleep(0.1)
    finally:
        client.close()
        engine.kill()
    eventually(lambda: has_ended(ranks[1]))


@pytest.mark.long
def test_a_rank_that_is_killed_ends_its_replica_and_its_request_goes_on_elsewhere(
    tmp_path, tiny_model
):
    engine = {"tensor_parallel": 2, "kv_blocks": 64, "host_cache": "1MB"}
    config = {"model": str(tiny_model), "engine": engine, "shared": {"replicas": 2}}
    asked = {"prompt": [7] * 40, "max_tokens": 200, "temperature": 0}
    with Server.configured(tmp_path, **config) as server:
        ray.init(address=server.ray_address, log_to_driver=False)
        groups = [g for g in ray.util.placement_group_table().values() if g["state"] == "CREATED"]
        assert [group["bundles"] for group in groups] == [{0: {"CPU": 0.5}}] * 2
        ranks = {r["id"]: [*map(psutil.Process, r["rank_pids"])] for r in server.replicas()}
        assert list(map(len, ranks.values())) == [2, 2]
        for _, other in ranks.values():  # so that the request can't end first
            other.suspend()
        with ThreadPoolExecutor() as threads:
            answer = threads.submit(server.complete, **asked)
            (busy,) = eventually(lambda: [r["id"] for r in server.replicas() if r["routed"]])
            lost = ranks.pop(busy)
            lost[1].kill()
            ((survivor, (_, other)),) = ranks.items()
            other.resume()
        again = server.complete(**asked)
        assert (answer.result()["replica"], answer.result()["text"]) == (survivor, again["text"])
        eventually(lambda: all(map(has_ended, lost)))
        eventually(lambda: "rank 1 ended with status -9" in server.log.read_text())
