"""A cluster moves to another machine, from the embedded Redis to one under Sentinel."""

import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.jobs.test_batches import line
from tests.cluster.test_lifecycle import assert_ends_with_all_its_processes
from tests.servers import Server, eventually, redis_under_sentinel

BODY = {"prompt": "Once", "max_tokens": 8, "temperature": 0}


def submit(server, key):
    sent = server.client(key).post("/v1/completions", json=BODY, headers={"x-synchronous": "false"})
    return sent.raise_for_status().headers["x-next-token"]


def text_of(server, key, job):
    def ended():
        polled = server.client(key).post("/v1/completions", headers={"x-starting-token": job})
        return polled.raise_for_status().status_code == 200 and polled.json()

    return eventually(ended)["choices"][0]["text"]


def complaints(server):
    return re.findall(r".*(?:ERROR|Traceback|Error|without Redis).*", server.log.read_text())


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_backup_under_traffic_restores_whole_and_starts_and_stops_log_no_error(
    tmp_path, tiny_model
):
    config = {"model": str(tiny_model), "admin_key": "admin", "prices": {"input": 1}}
    config |= {"shared": {"replicas": 1}, "gateway": {"replicas": 2}}
    for name in "old", "new":
        (tmp_path / name).mkdir()
    file, jobs, done = tmp_path / "backup.zip", [], threading.Event()

    def state():
        routes = "tenants", "tenants/acme/keys", "usage?by=day&by=key&by=model"
        tenants, keys, usage = (server.http.get(f"/admin/{route}").json() for route in routes)
        return tenants, [key["id"] for key in keys["keys"]], usage["tenants"]["quiet"]

    def keep_busy():
        while not done.wait(0.05):
            jobs.append(submit(server, key))

    with Server.configured(tmp_path / "old", **config) as server, ThreadPoolExecutor() as threads:
        for name in "acme", "quiet":
            assert not server.command("tenants", "create", name, "weight=2").returncode
        key = server.command("keys", "create", "acme").stdout.strip()
        expected = server.complete("Once", "quiet", max_tokens=8)["text"]
        client, lines = server.openai(key=key), "\n".join(map(line, range(1500))).encode()
        input = client.files.create(file=("in.jsonl", lines), purpose="batch").id
        batch = client.batches.create(
            input_file_id=input, endpoint="/v1/completions", completion_window="24h"
        ).id
        traffic = threads.submit(keep_busy)
        try:
            eventually(
                lambda: len(jobs) > 20 and client.batches.retrieve(batch).request_counts.completed
            )
            before, accepted = state(), list(jobs)
            assert "Tenants: 3. Keys: 1." in server.command("backup", file).stdout
        finally:
            done.set()
        traffic.result()
        client.batches.cancel(batch)
        assert_ends_with_all_its_processes(server, signal.SIGTERM)
        assert (complaints(server), file.stat().st_mode & 0o777) == ([], 0o600)

    with (
        redis_under_sentinel(tmp_path) as (url, master, replica),
        Server.configured(tmp_path / "new", **config, redis_url=url) as server,
    ):
        assert "Restored. Tenants: 3. Keys: 1." in server.command("restore", file).stdout
        assert "restored already" in server.command("restore", file).stderr
        assert state() == before
        assert {text_of(server, key, job) for job in accepted} == {expected}
        client = server.openai(key=key)
        output = eventually(lambda: client.batches.retrieve(batch).output_file_id, 300)
        assert len({*client.files.content(output).text.splitlines()}) == 1500
        assert client.files.content(input).content == lines
        assert "Files: 2." in server.command("backup", file).stdout

        master.stop()
        eventually(lambda: server.status()["redis"]["pid"] == replica.process.pid)
        eventually(lambda: all(server.status()["redis"]["writable"] for _ in range(12)))
        assert text_of(server, key, submit(server, key)) == expected
        assert state() == before

        replica.client().config_set("min-replicas-to-write", 5)
        assert "NOT USABLE (Redis refuses writes" in server.command("status").stdout
        eventually(lambda: re.search(r"redis_writable\{.*\} 0", server.http.get("/metrics").text))
        assert server.complete("Once", "acme", max_tokens=8)["text"] == expected
