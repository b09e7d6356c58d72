import asyncio
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from actors.timing import PHASES
from cluster.telemetry import log, recent
from cluster.telemetry.scrape import _merged
from cluster.telemetry.summary import Summary
from cluster.telemetry.tracing import Tracer

pytestmark = pytest.mark.anyio
ROUTE, BODY = "/v1/completions", {"prompt": [5, 6, 7], "max_tokens": 2}
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
async def test_any_gateway_explains_a_request_to_the_admin_and_to_its_tenant_alone(start, route):
    first, second = start(), start()
    id = (await first.client("other").post(route, json=CHAT)).json()["id"]
    await first.recent.flush()
    found = (await second.http.get(f"/admin/requests/{id}")).json()
    parts = [found[f"{phase}_seconds"] for phase in ("gateway", *PHASES)]
    assert (found["tenant"], found["replica"], found["completion_tokens"]) == (
        "other",
        "replica",
        2,
    )
    assert sum(parts) == pytest.approx(found["seconds"], abs=1e-3)
    assert (await second.client("other").get(f"/v1/requests/{id}")).json() == found
    assert (await second.http.get(f"/v1/requests/{id}")).status_code == 404


async def test_only_a_tenants_own_requests_push_its_older_ones_out(start, monkeypatch):
    monkeypatch.setattr(recent, "KEPT_REQUESTS", 2)
    gateway, tenants = start(), ["other", *["default"] * 3]
    ids = [(await gateway.client(t).post(ROUTE, json=BODY)).json()["id"] for t in tenants]
    found = [(await gateway.http.get(f"/admin/requests/{id}")).status_code for id in ids]
    assert found == [200, 404, 200, 200]


async def test_a_caller_who_gives_up_in_the_queue_is_logged_with_its_replica_and_prompt(
    start, model, until, serve_log
):
    model.allowance = 0
    asking = asyncio.create_task(start().http.post(ROUTE, json=BODY))
    await until(lambda: model.requests)
    await asyncio.sleep(0.01)
    asking.cancel()
    (text,) = await until(lambda: [each for each in serve_log.messages if '"request"' in each])
    line = json.loads(text)
    assert (line["status"], line["replica"], line["prompt_length"]) == (499, "replica", 3)
    assert line["queue_seconds"] > 0 == line["decode_seconds"]


def test_the_phases_are_those_of_the_slowest_choice():
    summary = Summary(seconds=10)
    summary.spend(None, [1])
    summary.spend(0, [3, 0, 1])
    for _attempt in range(2):
        summary.spend(1, [0, 0, 1, 0, 2])
    assert summary.phases() == dict.fromkeys(PHASES, 0) | {
        "gateway": 3,
        "queue": 1,
        "prefill": 2,
        "decode": 4,
    }


async def test_the_history_is_narrowed_to_a_tenant_and_counts_every_refusal(start):
    gateway = start(tenants={"other": {}, "off": {"enabled": False}})
    for tenant, body in ("default", BODY), ("other", BODY), ("other", {"prompt": 1}), ("off", BODY):
        await gateway.client(tenant).post(ROUTE, json=body)

    async def counts(route, tenant="default"):
        found = (await gateway.client(tenant).get(route)).json()["recent"]
        return found["requests"], found["invalid"], bool(found["first_token_p90"])

    assert await counts("/admin/history") == (4, 2, True)
    assert await counts("/admin/history?tenant=other&model=m") == (1, 0, True)
    assert await counts("/admin/history?tenant=off") == (1, 1, False)
    assert await counts("/v1/history", "other") == (2, 1, True)
    assert (await gateway.http.get("/admin/history?tenant=nobody")).status_code == 404
    tenants = (await gateway.http.get("/admin/latency")).json()["tenants"]
    assert {name: each["requests"] for name, each in tenants.items()} == {
        "default": 1,
        "other": 2,
        "off": 1,
    }


async def test_a_tenant_that_is_made_again_sees_nothing_of_the_last(start):
    gateway = await start().join()
    http = gateway.client("other")
    id = (await http.post(ROUTE, json=BODY)).json()["id"]
    for method in "DELETE", "PUT":
        (await gateway.http.request(method, "/admin/tenants/other")).raise_for_status()
    assert (await http.get(f"/v1/requests/{id}")).status_code == 404
    assert (await http.get("/v1/history?model=m")).json()["recent"]["requests"] == 0


async def test_spans_reach_a_collector_within_the_callers_trace(start):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        gateway, tracer = start(), Tracer(f"http://127.0.0.1:{server.server_port}")
        gateway.observer._trace, trace, parent = tracer.record, "ab" * 16, "cd" * 8
        headers = {"traceparent": f"00-{trace}-{parent}-01"}
        id = (await gateway.http.post(ROUTE, json=BODY, headers=headers)).json()["id"]
        await asyncio.to_thread(tracer.close)
    ((path, body),) = received
    *phases, whole = (
        ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans
    )
    assert (path, whole.trace_id.hex(), whole.parent_span_id.hex()) == ("/v1/traces", trace, parent)
    assert [(each.name, each.parent_span_id) for each in phases] == [
        (name, whole.span_id) for name in ("gateway", "queue")
    ]
    assert (await gateway.http.get(f"/admin/requests/{id}")).json()["trace_id"] == trace


def test_the_log_file_has_one_object_on_each_line_and_follows_a_rotation(
    tmp_path, serve_log, monkeypatch
):
    monkeypatch.setattr(log.logger, "handlers", [])
    log.log_to(file := tmp_path / "logs" / "warmfront.jsonl")
    log.log_event("request", id="1")
    file.rename(rotated := tmp_path / "old")
    logging.getLogger("ray.serve").error("Two\nlines.", exc_info=ValueError("why"))
    old, new = (json.loads(each.read_text()) for each in (rotated, file))
    assert (old["event"], old["id"], new["level"]) == ("request", "1", "ERROR")
    assert new["message"] == "Two\nlines.\nValueError: why"
    file.parent.rename(tmp_path / "gone")
    log.log_event("request", id="which must not fail")


def test_each_family_of_metrics_appears_once_with_every_nodes_series():
    def page(node, *names):
        return "".join(
            f'# HELP {n} Text.\n# TYPE {n} gauge\n{n}{{node="{node}"}} 1\n' for n in names
        )

    merged = _merged([page("a", "ray_warmfront_x", "ray_own"), page("b", "ray_warmfront_x")])
    assert merged == page("a", "ray_warmfront_x") + 'ray_warmfront_x{node="b"} 1\n'
