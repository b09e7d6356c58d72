import json

import psutil
import pytest

from tests.servers import eventually

ROUTE = "/v1/completions"


@pytest.mark.long
def test_200_jobs_each_end_once_though_a_gateway_a_replica_and_redis_are_killed(server, tenant):
    headers = {"x-tenant": tenant}
    asked = {"max_tokens": 60, "temperature": 0, "ignore_eos": True}
    prompts = [[100 + n % 20] * 8 for n in range(200)]
    answers = server.complete(prompts[:20], tenant, **asked)["choices"]

    def allow(rate):
        """Holds jobs back, so that some are left for each death however fast the machine is."""
        limit = {"requests_per_minute": rate}
        eventually(lambda: server.http.patch(f"/admin/tenants/{tenant}", json=limit).is_success)

    allow(60)
    tokens, heard = {}, [""] * 200
    for n, prompt in enumerate(prompts):
        body = asked | {"prompt": prompt, "stream": n % 2 == 0}
        sent = server.http.post(ROUTE, json=body, headers=headers | {"x-synchronous": "false"})
        tokens[n] = sent.raise_for_status().headers["x-next-token"]

    def queued():
        with server.redis() as client:
            return client.xlen(f"warmfront:{{jobs}}:1:stream:{tenant}:requests")

    status = server.status()
    for n, victim in enumerate([status["gateways"][0], server.replicas()[0], status["redis"]]):
        allow(85 + 25 * n)
        eventually(lambda: server.work()["running"])
        assert queued()
        psutil.Process(victim["pid"]).kill()
        eventually(lambda pid=victim["pid"]: not psutil.pid_exists(pid))
        eventually(lambda: answers_soon(server))
    allow("unlimited")

    def all_collected():
        for n, token in list(tokens.items()):
            page = server.http.post(ROUTE, headers=headers | {"x-starting-token": token})
            if page.status_code != 200:
                assert page.status_code in (202, 500, 503), page.text
                return False
            parts = [page.text] if n % 2 else page.text.removeprefix("data: ").split("\n\ndata: ")
            parts = [json.loads(part) for part in parts if not part.startswith("[DONE]")]
            heard[n] += "".join(part["choices"][0]["text"] for part in parts)
            tokens[n] = page.headers.get("x-next-token")
            if not tokens[n]:
                del tokens[n]
        return not tokens

    eventually(all_collected)
    assert heard == [answers[n % 20]["text"] for n in range(200)]
    eventually(lambda: not queued())
    server.kill_and_wait()


def answers_soon(server):
    status = server.http.get("/admin/status")
    return status.is_success and status.json()["redis"]["connected"]


def test_the_handle_submits_collects_and_cancels(server, tenant):
    app, asked = server.handle, {"max_tokens": 5, "temperature": 0, "logit_bias": {7: 1}}
    job = app.submit.remote("Once", tenant, idempotency_key="k", **asked).result()
    assert app.submit.remote("Once", tenant, idempotency_key="k", **asked).result() == job
    direct = app.generate.remote("Once", tenant, **asked).result()
    assert app.result.remote(job, tenant).result()["token_ids"] == direct["token_ids"]
    assert not app.cancel.remote(job, tenant).result()
    with pytest.raises(ValueError, match="unknown"):
        app.result.remote(job).result()
    endless = app.submit.remote("Go", tenant, max_tokens=6000, ignore_eos=True).result()
    with pytest.raises(TimeoutError):
        app.result.remote(endless, tenant, timeout=0.01).result()
    assert app.cancel.remote(endless, tenant).result()
    with pytest.raises(RuntimeError, match="cancelled"):
        app.result.remote(endless, tenant).result()
    with pytest.raises(ValueError, match="context length"):
        app.result.remote(app.submit.remote([5, 6], max_tokens=8191).result()).result()
    outputs = app.workflow.remote("twice", {"text": "Once"}, tenant).result()["outputs"]
    job = app.submit.remote({"text": "Once"}, workflow="twice").result()
    assert app.result.remote(job).result()["outputs"] == outputs
    assert outputs["b"] == server.complete(outputs["a"])["text"]


def test_the_openai_client_runs_a_background_response_and_a_batch(server, tenant):
    client, asked = server.openai(tenant), {"model": "tiny", "temperature": 0}
    body = asked | {"input": "Hi", "max_output_tokens": 30}
    job, expected = (client.responses.create(**body, background=b) for b in (True, False))
    assert eventually(lambda: client.responses.retrieve(job.id).output_text) == expected.output_text
    with client.responses.create(**body, background=True, stream=True) as stream:
        first = next(stream)
    with client.responses.stream(response_id=first.response.id, starting_after=0) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
    assert "".join(deltas) == expected.output_text

    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": body})
    file = client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/responses", completion_window="24h"
    )
    output = eventually(lambda: client.batches.retrieve(batch.id).output_file_id)
    answer = client.files.content(output).json()["response"]["body"]
    assert answer["output"][0]["content"][0]["text"] == expected.output_text
    assert answer["service_tier"] == "flex"

    server.http.delete(f"/admin/tenants/{tenant}").raise_for_status()
    server.http.put(f"/admin/tenants/{tenant}").raise_for_status()
    assert (client.files.list().data, client.batches.list().data) == ([], [])
    assert not list(server.folder.glob(f".warmfront/files/{tenant}.*/*"))


def test_the_command_runs_a_file_and_writes_results_in_its_order(server, tmp_path):
    bodies = [{"prompt": f"{9 - n} " * 40, "max_tokens": 2} for n in range(6)]
    lines = [
        json.dumps({"custom_id": str(n), "url": ROUTE, "body": b}) for n, b in enumerate(bodies)
    ]
    lines.insert(2, "{oops")
    (tmp_path / "in.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    run = server.command("batch", tmp_path / "in.jsonl")
    assert (run.returncode, "line 3: isn't" in run.stderr, "6 of 7" in run.stdout) == (
        1,
        True,
        True,
    )
    results = map(json.loads, (tmp_path / "in.results.jsonl").read_text().splitlines())
    assert [result["custom_id"] for result in results] == ["0", "1", None, "2", "3", "4", "5"]
    assert "exists" in server.command("batch", tmp_path / "in.jsonl").stderr
