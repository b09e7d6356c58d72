"""Today's code on what each release stored. make_fixture.py makes the folders beside this file."""

import json
import shutil
from pathlib import Path

import pytest

from tests.releases.make_fixture import ADMIN
from tests.releases.stored import StoredCluster, embedded_data, restore
from tests.servers import eventually

pytestmark = pytest.mark.long

FIXTURES = sorted(file.parent for file in Path(__file__).parent.glob("*/answers.json"))


@pytest.fixture(params=FIXTURES, ids=lambda fixture: fixture.name)
def old(request, tmp_path):
    """What a release answered. What it stored is in `tmp_path`."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    return json.loads((tmp_path / "answers.json").read_text())


def without_new_fields(now, then):
    if isinstance(now, dict) and isinstance(then, dict):
        return {name: without_new_fields(now[name], then[name]) for name in then if name in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_new_fields, now, then))
    return now


def text_of(completion):
    return completion["choices"][0]["text"]


def test_everything_that_a_release_stored_opens_whole(tmp_path, old):
    with embedded_data(tmp_path / "state") as client:
        restore(client, json.loads((tmp_path / "redis.json").read_text()))
    disk, shared, queued = old["disk"], old["shared"], old["queued"]

    def usage_of_repeating(case):
        answer = server.ask(case["key"], "POST", "/v1/completions", json=case["body"])
        assert answer["status"] == 200, answer
        assert text_of(answer["body"]) == case["text"]
        usage = answer["body"]["usage"]
        return usage | usage["prompt_tokens_details"]

    def tiers():
        body = {"prompts": [disk["body"]["prompt"]]}
        (result,) = server.ask(disk["key"], "POST", "/v1/cache/query", json=body)["body"]["results"]
        return [replica["tiers"] for replica in result["replicas"]]

    with StoredCluster.configured(tmp_path, **old["config"]) as server:
        for read in old["reads"]:  # There is no replica yet, so no job can change these.
            now, then = server.ask(**read["request"]), read["answer"]
            assert without_new_fields(now, then) == then, read["request"]
            if isinstance(then["body"], dict) and "tenants" in then["body"]:
                assert now["body"]["tenants"].keys() == then["body"]["tenants"].keys()

        usage = server.ask(ADMIN, "GET", "/admin/usage?by=model")["body"]["tenants"]
        (model,) = {group["model"] for each in usage.values() for group in each["groups"]}
        assert model == server.ask(ADMIN, "GET", "/admin/status")["body"]["model"]

        server.scale(1)
        assert eventually(tiers)[0]["disk"] == disk["cached_tokens"] > 0
        # Only a replica's first load from disk is sure to be preferred to computing.
        assert usage_of_repeating(disk)["cached_tokens"] == disk["cached_tokens"]

        usage = usage_of_repeating(shared)  # Its prompt is shorter than a block.
        assert usage["cached_tokens"] == usage["prompt_tokens"]

        assert text_of(server.job_result(queued["key"], queued["token"])["body"]) == queued["text"]
        output = server.batch_result(queued["key"], queued["batch"])["output_file_id"]
        line = server.ask(queued["key"], "GET", f"/v1/files/{output}/content")["body"]
        assert text_of(json.loads(line)["response"]["body"]) == queued["text"]


def test_a_key_that_a_release_withdrew_stays_refused_when_redis_has_lost_its_data(tmp_path, old):
    with StoredCluster.configured(tmp_path, **old["config"]) as server:
        statuses = {
            n: server.ask(key, "GET", "/v1/usage")["status"] for n, key in old["keys"].items()
        }
        assert statuses == {"declared": 200, "withdrawn": 401}
