"""What each released format stored. These bytes never change: a new format adds its own."""

import pytest

from cluster.errors import ServerError
from cluster.jobs.records import First, Job
from cluster.requests.sharing import Shared

pytestmark = pytest.mark.anyio
ID, BATCH, FILE = "a" * 32, "batch_" + "b" * 32, "file-" + "c" * 32
PIECE = (
    '{"index":0,"text":"old","token_ids":[1000],"finish_reason":null,"prompt_tokens":1,'
    '"cached_tokens":0,"replica":"r","service_tier":"default"}'
)
LINE = '{"custom_id":"%d","body":{"prompt":"Once","max_tokens":1}}\n'


def job_1(id, route, body, shown="{}"):
    return (
        f'{{"format":1,"id":"{id}","tenant":"default","owner":"default.0","key":"local",'
        f'"route":"{route}","body":{body},"model":"m","shown":{shown},"created":4000000000,'
        '"seed":5}'
    )


def store_1(client, id, head, items=(), end=None, lane=None):
    base = ":results:1:{default.0}"
    client.hset(f"{base}:record:{id}", mapping={"head": head} | ({"end": end} if end else {}))
    client.expire(f"{base}:record:{id}", 3600)
    for item in items:
        client.rpush(f"{base}:items:{id}", item)
    if lane:
        stream = f":{{jobs}}:1:stream:default:{lane}"
        client.xgroup_create(stream, "gateways", 0, mkstream=True)
        entry = client.xadd(stream, {"owner": "default.0", "id": id})
        client.hset(f":{{jobs}}:1:notes:default.0:{id}", mapping={"entry": entry, "tries": 1})
        client.sadd(":{jobs}:1", f"default:{lane}")


async def test_an_ended_job_of_format_1_is_read(start, redis_server):
    end = '{"format":1,"status":200,"body":{"kept":true},"headers":{"x-replica":"r"}}'
    store_1(redis_server.client(), ID, job_1(ID, "/v1/completions", '{"prompt":"Once"}'), end=end)
    response = await start().http.post("/v1/completions", headers={"x-starting-token": ID})
    assert (response.json(), response.headers["x-replica"]) == ({"kept": True}, "r")


async def test_a_half_streamed_job_of_format_1_is_continued(start, redis_server, model, until):
    head = job_1(ID, "/v1/completions", '{"prompt":"Once","max_tokens":2,"stream":true}')
    entry = f'{{"format":1,"event":{{"choices":[{{"text":"old"}}]}},"pieces":[{PIECE}]}}'
    store_1(redis_server.client(), ID, head, [entry], lane="requests")
    http = start().http

    async def whole():
        page = await http.post("/v1/completions", headers={"x-starting-token": ID})
        return "[DONE]" in page.text and page.text

    assert (await until(whole)).count('"text"') == 2
    assert [(order.output, order.sampling.seed) for order in model.requests] == [((1000,), 5)]


async def test_a_file_and_a_half_run_batch_of_format_1_are_read(
    start, redis_server, tmp_path, model, until
):
    (folder := tmp_path / "files" / "default.0" / BATCH).mkdir(parents=True)
    (folder.parent / FILE).write_text("content")
    (folder.parent / f"{FILE}.json").write_text(
        f'{{"format":1,"id":"{FILE}","filename":"in.jsonl","purpose":"batch","bytes":7,'
        '"created":1.5,"expires_at":4000000000}'
    )
    (folder / "input").write_text(LINE % 1 + LINE % 2)
    (folder / "output").write_text(
        f'{{"id":"{BATCH}_1","custom_id":"1","response":{{"body":{{}}}},"error":null}}\n'
    )
    head = job_1(
        BATCH, "/v1/batches", '{"endpoint":"/v1/completions"}', '{"expires_at":4000000000}'
    )
    store_1(redis_server.client(), BATCH, head, lane="batches")
    client = start().openai()

    async def output():
        return (await client.batches.retrieve(BATCH)).output_file_id

    assert (await client.files.content(await until(output))).text.count("\n") == 2
    assert ((await client.files.content(FILE)).text, len(model.requests)) == ("content", 1)


def test_a_shared_piece_and_a_key_of_format_1_are_read_and_a_newer_format_is_named():
    assert First.decode(f'{{"format":1,"id":"{ID}"}}').id == ID
    assert (
        Shared.decode(f'{{"format":1,"writer":"w","origin":"w","piece":{PIECE}}}').piece["text"]
        == "old"
    )
    with pytest.raises(ServerError, match="format 2"):
        Job.decode(b'{"format":2}')
