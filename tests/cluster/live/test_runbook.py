"""The procedures of docs/runbook.md. `test_restore.py` and `tests/releases` have the others."""

import json
import re

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import eventually


def run(server, *words):
    done = server.command(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_key_is_rotated_and_no_request_fails(server, tenant):
    def works(key):
        body = {"prompt": "Go", "max_tokens": 1}
        return [server.client(key).post("/v1/completions", json=body).is_success for _ in range(6)]

    old = run(server, "keys", "create", tenant, "--label", "old").strip()
    new = run(server, "keys", "create", tenant, "--label", "new", "--expires-in", "90d").strip()
    assert all(works(old) + works(new))
    (id,) = re.findall(r"(key-\w+) +old", run(server, "keys", "list", tenant))
    run(server, "keys", "revoke", tenant, id)
    assert (any(works(old)), all(works(new))) == (False, True)


def test_a_slow_request_is_explained_afterwards(server, tenant):
    with server.flag("slow"):
        id = server.complete("Go", tenant, max_tokens=5, ignore_eos=True, temperature=1)["id"]
    assert "The most time went to generating" in run(server, "requests", "show", id)
    found = json.loads(run(server, "requests", "show", id, "--json"))
    assert 0.5 <= found["prefill_seconds"] < found["decode_seconds"] < found["seconds"]
    assert "isn't among" in server.command("requests", "show", "0" * 32).stderr


def test_a_caller_who_gives_up_during_the_prefill_is_logged_with_what_was_done(
    server, tenant, tokens
):
    def logged():
        lines = map(json.loads, (server.folder / "log.jsonl").read_text().splitlines())
        return [
            line for line in lines if (line["event"], line.get("tenant")) == ("request", tenant)
        ]

    with server.flag("slow"), server.send({"prompt": tokens(4000)}, tenant):
        eventually(lambda: server.cached_blocks(tenant))
    (line,) = eventually(logged)
    assert (line["status"], line["prompt_length"]) == (499, 4000)
    assert line["replica"] and line["prompt_tokens"] and line["prefill_seconds"]


def test_bench_sizes_a_described_load_and_a_trace(server, tenant, tmp_path):
    common = "bench", "--tenant", tenant, "--seconds", "2", "--plot", tmp_path / "plot.png"
    load = "--rate", "8", "--prompt-tokens", "256", "--shared-tokens", "192", "--output-tokens", "4"
    printed = run(server, *common, *load, "--target", "600")
    assert "This load needs 1 replica with" in printed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    rows = [(0, 600, [1, 2]), (900, 1100, [1, 3, 4]), (950, 10**5, [*range(200)])]
    fields = "timestamp", "input_length", "hash_ids"
    lines = [json.dumps(dict(zip(fields, row, strict=True), output_length=2)) for row in rows]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    report = json.loads(run(server, *common, "--trace", trace, "--target", "0.001", "--json"))
    assert (report["requests"], report["too_long"], report["needs"]) == (2, 1, None)
    assert report["measured"]["cached"] > 0.25


def test_the_metrics_key_reads_the_whole_clusters_metrics_and_nothing_else(server, tenant):
    for _ in range(6):
        server.complete("Go", tenant)
    scraper = server.client("metrics-secret")

    def total(name, **labels):
        families = [
            *text_string_to_metric_families(scraper.get("/metrics").raise_for_status().text)
        ]
        assert len({family.name for family in families}) == len(families)
        found = (
            s for family in families for s in family.samples if s.name == f"ray_warmfront_{name}"
        )
        return sum(each.value for each in found if labels.items() <= each.labels.items())

    eventually(lambda: total("phase_seconds_count", tenant=tenant, phase="prefill") == 6)
    assert total("node_up") == total("redis_writable") == 1 < total("blocks_capacity")
    assert server.http.get("/metrics").is_success
    assert server.client("acme-secret").get("/metrics").status_code == httpx.codes.FORBIDDEN
    for route in "/admin/status", "/v1/models", "/v1/usage", "/openapi.json":
        assert scraper.get(route).status_code == httpx.codes.FORBIDDEN
    assert server.http.patch(
        f"/admin/tenants/{tenant}", json={"api_keys": ["metrics-secret"]}
    ).is_error
    assert server.status()["version"] in run(server, "--version")
