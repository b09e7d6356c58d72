"""A released cluster is upgraded to today's code, by the steps in docs/deployment.md."""

import contextlib
import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray

from benchmarks.cluster import free_port, write_config
from tests.releases.released import PACKAGES, in_git, install
from tests.servers import BIN, ROOT, Server, eventually

RELEASE = "1f70679"
PROMPTS = [f"Shelf {n} holds {3 * n} jars. " * 8 for n in range(4)]
OPTIONS = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}


def whole(server, prompt, tenant="busy"):
    return server.complete(prompt, tenant, **OPTIONS)["text"]


def streamed(server, prompt):
    body = {"prompt": prompt, "stream": True, **OPTIONS}
    response = server.http.post("/v1/completions", json=body, headers={"x-tenant": "busy"})
    *events, last = [line.removeprefix("data: ") for line in response.text.split("\n") if line]
    assert (response.status_code, last) == (200, "[DONE]"), response.text
    assert not any("error" in json.loads(event) for event in events), response.text
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


@contextlib.contextmanager
def traffic(server, known):
    """Raises at its end if a request failed, or got a wrong answer."""
    done, answered = threading.Event(), []

    def keep_asking(ask):
        while not done.is_set():
            for prompt, text in known.items():
                assert ask(server, prompt) == text
                answered.append(prompt)
                done.wait(0.2)

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(keep_asking, ask) for ask in (whole, streamed)]
        try:
            yield answered
        finally:
            done.set()
            for client in clients:
                client.result()


def processes(server):
    status = server.status()
    listed = *status["gateways"], status["supervisor"], status["redis"], *server.replicas()
    return [psutil.Process(process["pid"]) for process in listed if process["pid"]]


def dashboard_url(server):
    """Ray takes the first free port."""
    with ray.init(address=server.ray_address, log_to_driver=False) as context:
        return f"http://{context.dashboard_url}"


@pytest.mark.long
@pytest.mark.timeout(900)
def test_an_upgrade_under_traffic_replaces_every_process_and_loses_nothing(tmp_path, tiny_model):
    if not in_git(RELEASE):
        pytest.skip(f"git doesn't have the released commit {RELEASE}: this needs a full clone")
    installed, port = tmp_path / "installed", free_port()
    env = {"PYTHONPATH": str(installed)}
    config = {"model": str(tiny_model), "shared": {"replicas": 2}, "tenants": {"busy": {}}}
    command = [
        *install(RELEASE, installed),
        "serve",
        write_config(tmp_path, port, proxy=True, **config),
    ]

    def get(path):
        return server.http.get(path).raise_for_status().json()

    def post_as_kept(headers, body=None):
        headers = {"x-tenant": "kept"} | headers
        return server.http.post("/v1/completions", json=body, headers=headers).raise_for_status()

    def result_of(job):
        response = post_as_kept({"x-starting-token": job})
        return response.status_code == 200 and response.json()

    with Server(command, tmp_path, port, env=env) as server:
        server.http.timeout = 400  # Requests wait for a new replica, which may have to compile.
        server.http.put("/admin/tenants/kept", json={"weight": 3}).raise_for_status()
        known = {prompt: whole(server, prompt, "kept") for prompt in PROMPTS}
        accepted = post_as_kept({"x-synchronous": "false"}, {"prompt": PROMPTS[0], **OPTIONS})
        job = accepted.headers["x-next-token"]
        result = eventually(lambda: result_of(job))
        tenants, usage = get("/admin/tenants")["tenants"], get("/admin/usage")["tenants"]["kept"]
        old, address = processes(server), dashboard_url(server)
        assert (len(old), usage["requests"]) == (5, len(PROMPTS) + 1)

        with traffic(server, known) as answered:
            for package in PACKAGES:
                shutil.rmtree(installed / package)
                shutil.copytree(ROOT / package, installed / package)
            changed = write_config(tmp_path, port, proxy=True, **config, release="next")
            deploy = [BIN / "serve", "deploy", "--address", address, changed]
            subprocess.run(deploy, cwd=tmp_path, env=os.environ | env, check=True)
            assert psutil.wait_procs(old, timeout=400)[1] == []
            eventually(lambda: len(processes(server)) == len(old), 240)

        now = get("/admin/tenants")["tenants"]
        assert now.keys() == tenants.keys()
        assert all(now[name].items() >= fields.items() for name, fields in tenants.items())
        assert get("/admin/usage")["tenants"]["kept"].items() >= usage.items()
        assert get("/admin/usage")["tenants"]["busy"]["requests"] == len(answered) > 0
        assert (result_of(job), result["choices"][0]["text"]) == (result, known[PROMPTS[0]])
        assert {prompt: streamed(server, prompt) for prompt in PROMPTS} == known
