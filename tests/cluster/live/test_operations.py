import json
import os
import re
from pathlib import Path

import httpx
import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import ROOT, eventually

STORY = "The lighthouse keeper counts the ships that pass, and writes each name in a ledger. " * 4


def events(server, **wanted):
    lines = map(json.loads, re.findall(r'\{"event": .*\}', server.log.read_text()))
    return [line for line in lines if wanted.items() <= line.items()]


def samples(server):
    token = os.environ.get("RAY_AUTH_TOKEN") or (Path.home() / ".ray" / "auth_token").read_text()
    url, headers = f"http://127.0.0.1:{server.metrics_port}", {"authorization": f"Bearer {token}"}
    text = httpx.get(url, headers=headers, timeout=60).raise_for_status().text
    ours = "\n".join(line for line in text.splitlines() if "ray_warmfront_" in line)
    return [s for family in text_string_to_metric_families(ours) for s in family.samples]


def test_a_request_and_an_admin_change_each_log_one_line_without_text_or_keys(server, tenant):
    server.http.patch(f"/admin/tenants/{tenant}", json={"api_keys": ["a-secret"], "weight": 2})
    answer = server.openai(key="a-secret").completions.create(model="tiny", prompt=STORY)
    refused = server.client("a-secret").post("/v1/completions", json={"lighthouse": 1})
    assert refused.status_code == 400
    eventually(lambda: events(server, event="refused", tenant=tenant, status=400))
    (line,) = eventually(lambda: events(server, event="request", tenant=tenant))
    assert answer.id.endswith(line["id"])
    assert line["model"] == "tiny"
    assert (line["status"], line["prompt_tokens"]) == (200, answer.usage.prompt_tokens)
    assert 0 < line["routing_seconds"] < line["first_token_seconds"] <= line["seconds"]
    _created, changed = eventually(
        lambda: (e := events(server, event="admin", tenant=tenant))[1:] and e
    )
    assert changed["changes"] == {"api_keys": [line["key"]], "weight": 2}
    assert (changed["actor"], changed["address"]) == ("admin", "127.0.0.1")
    assert not re.search("lighthouse|a-secret", server.log.read_text())


def test_the_metrics_count_by_tenant_and_hold_all_that_the_shipped_configs_ask_for(
    server, new_tenant, tokens
):
    tenant, prompt = new_tenant(requests_per_minute=2), tokens(70)
    server.complete(prompt, tenant, stream=False, max_tokens=9)
    server.complete(prompt + tokens(20), tenant, max_tokens=9)
    limited = server.http.post(
        "/v1/completions", json={"prompt": "a"}, headers={"x-tenant": tenant}
    )
    assert limited.status_code == 429
    expected = [
        ("requests_total", {"model": "tiny", "pool": "shared", "outcome": "ok"}, 2),
        ("tokens_total", {"kind": "prompt"}, 160),
        ("hit_tokens_total", {"pool": "shared", "tier": "device"}, 64),
        ("limited_total", {"limit": "requests_per_minute"}, 1),
        ("first_token_seconds_count", {}, 2),
        ("routing_seconds_count", {}, 2),
        ("request_seconds_count", {"model": "tiny"}, 2),
        ("tenant_blocks", {}, 6),
    ]

    def arrived():
        own = [s for s in samples(server) if s.labels.get("tenant") == tenant]
        return all(
            value
            == sum(
                s.value
                for s in own
                if s.name == f"ray_warmfront_{name}" and labels.items() <= s.labels.items()
            )
            for name, labels, value in expected
        )

    eventually(arrived, 60)
    shipped = [(ROOT / "configs" / name).read_text() for name in ("grafana.json", "alerts.yaml")]
    assert json.loads(shipped[0])["panels"] and yaml.safe_load(shipped[1])["groups"]
    asked = set(re.findall(r"ray_warmfront_\w+", "".join(shipped)))
    occasional = {f"ray_warmfront_{name}_total" for name in ("pauses", "resumes", "inputs")}
    assert asked - {sample.name for sample in samples(server)} <= occasional
    targets = [s.labels for s in samples(server) if s.name == "ray_warmfront_replicas_target"]
    assert {each["model"] for each in targets if each["pool"] == "shared"} == {"tiny"}


def test_an_operator_lists_a_request_and_cancels_it(server, tenant):
    client = server.openai(tenant).completions
    stream = client.create(
        model="tiny",
        prompt="Go",
        max_tokens=6000,
        n=8,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    id = next(stream).id
    listed, *_ = server.http.get(f"/admin/requests?tenant={tenant}").json()["requests"]
    assert (id.endswith(listed["id"]), listed["prompt_tokens"]) == (True, 1)
    assert server.http.get("/admin/requests?tenant=acme").json() == {"requests": []}
    assert listed["id"] in server.command("requests", "list").stdout
    assert server.command("requests", "cancel", id).returncode == 0
    with pytest.raises(openai.APIError, match="an operator cancelled"):
        list(stream)
    # The first choice to end fails the stream, and the other replica may be a step behind.
    eventually(lambda: server.http.delete(f"/admin/requests/{id}").status_code == 404)


def test_explain_points_at_a_timestamp_and_quotes_earlier_prompts_only_to_the_admin(
    server, new_tenant, tmp_path
):
    def chat(time):
        return [{"role": "system", "content": f"{STORY}It is {time}. {STORY}"}]

    tenant = new_tenant(api_keys=["its-secret"])

    def explain(messages, key="admin-secret", tenant=tenant):
        sent = {"json": {"messages": messages}, "headers": {"x-tenant": tenant}}
        return server.client(key).post("/v1/cache/explain", **sent).raise_for_status().json()

    first = server.handle.generate.remote(chat("09:15"), tenant, max_tokens=1).result()
    assert explain(chat("09:15"))["divergence"] is None
    told = explain(chat("09:42"))
    costs = {each["replica"]: each["total"] for each in told["candidates"]}
    assert (len(costs), told["replica"], min(costs, key=costs.get)) == (2, *[first["replica"]] * 2)
    fork = told["divergence"]
    assert (fork["before"][-9:], fork["after"][:2], fork["earlier"][:2]) == (
        "It is 09:",
        "42",
        "15",
    )
    assert told["cached_tokens"] == fork["token"] // 16 * 16 > 0
    assert explain(chat("09:42"), "its-secret")["divergence"] == fork | {"earlier": None}
    assert explain(chat("09:42"), tenant="default")["divergence"]["token"] < fork["token"]

    (tmp_path / "body.json").write_text(json.dumps({"messages": chat("09:42"), "stream": True}))
    printed = server.command("explain", "--tenant", tenant, "--file", tmp_path / "body.json").stdout
    print(printed)
    earlier, this, caret = printed.splitlines()[-3:]
    assert (earlier[caret.index("^") :][:2], this[caret.index("^") :][:2]) == ("15", "42")
    server.http.delete(f"/admin/tenants/{tenant}/cache").raise_for_status()
    assert explain(chat("09:42"))["divergence"]["earlier"] is None


def test_a_stream_whose_step_fails_goes_on_elsewhere(server, tenant):
    asked = {"model": "tiny", "prompt": "Go", "max_tokens": 300, "temperature": 0}
    client = server.openai(tenant).completions
    pids = {replica["id"]: replica["engine_pid"] for replica in server.replicas()}
    with server.flag("slow"):
        stream = client.create(**asked, stream=True)
        with server.flag(f"broken-{pids[stream.response.headers['x-replica']]}"):
            eventually(lambda: "a step of replica" in server.log.read_text())
    assert "".join(c.choices[0].text for c in stream) == client.create(**asked).choices[0].text
    assert eventually(lambda: events(server, event="request", tenant=tenant))[0]["resumes"] == 1


def test_a_request_that_hangs_two_replicas_is_failed_and_they_are_replaced(server, tenant):
    before = {replica["id"] for replica in server.replicas()}
    with pytest.raises(openai.APIStatusError, match="2 replicas were lost") as caught:
        client = server.openai(tenant).with_options(max_retries=2)
        client.completions.create(model="tiny", prompt=[49_000, 49_001, 49_002])
    assert caught.value.status_code == 503
    assert server.complete("Go", tenant)["replica"] not in before
    assert [line["status"] for line in events(server, event="request", tenant=tenant)][:1] == [503]
    assert server.log.read_text().count("RuntimeError: a step has been running") == 2
