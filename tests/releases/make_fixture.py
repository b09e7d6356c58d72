"""Saves what a release stores, for test_stored_data.py. Run it once for each release:

    python -m tests.releases.make_fixture COMMIT

The folder COMMIT then has `model`, `state` (the state_dir), `redis.json`, and `answers.json` with
the config and what that release answered. Never edit them: they stand for users' data.
"""

import json
import os
import shutil
import string
import sys
import tempfile
from pathlib import Path

import psutil
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from benchmarks.cluster import free_port, write_config
from tests.releases.released import install
from tests.releases.stored import StoredCluster, dump, embedded_data
from tests.servers import eventually
from tests.tiny import save_tiny_model

ADMIN, ACME, WITHDRAWN, SHARER = (f"{name}-key-of-a-test" for name in ("admin", "acme", "old", "s"))
CONFIG = {
    "model": "./model",
    "served_model_name": "tiny",
    "state_dir": "state",
    "admin_key": ADMIN,
    "engine": {"device": "cpu", "kv_blocks": 100, "disk_cache": "1MB"},
    "shared": {"replicas": 0},  # or one starts before Redis is read, and runs the queued jobs
    "tenants": {
        "acme": {"api_keys": [WITHDRAWN, ACME], "weight": 2},
        "sharer": {"api_keys": [SHARER], "result_cache": True},
    },
}
DOCUMENT = "Shelf 1 holds 3 jars. Shelf 2 holds 6 jars. Shelf 3 holds 9 jars. Shelf 4 holds"

# Files, jobs and batches store their own deadlines, so the code that writes them lives a century
# from now. Ray keeps the real time.
FUTURE_CLOCK = """
import sys, time

def shifted(real=time.time):
    ours = sys._getframe(1).f_globals.get("__name__", "").startswith("cluster.")
    return real() + ours * 100 * 365 * 86_400

time.time = shifted
"""


def save_model(folder):
    """Its tokens are single characters."""
    vocabulary = {token: n for n, token in enumerate(["<unk>", "<s>", "</s>", *string.printable])}
    save_tiny_model(folder, vocab_size=len(vocabulary), hidden_size=32, dtype="bfloat16")
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=template
    ).save_pretrained(folder)


def completion(prompt, **more):
    return {"prompt": prompt, "max_tokens": 6, "temperature": 0, "ignore_eos": True, **more}


class Recorder:
    def __init__(self, server):
        self.server, self.reads = server, []

    def do(self, key, method, path, **more):
        answer = self.server.ask(key, method, path, **more)
        assert answer["status"] == 200, answer
        return answer["body"]

    def read(self, key, path, method="GET", status=200, **more):
        """Note a request that must always get the answer that it gets now."""
        request = {"key": key, "method": method, "path": path, **more}
        answer = self.server.ask(**request)
        assert answer["status"] == status, answer
        self.reads.append({"request": request, "answer": answer})
        return answer["body"]

    def text(self, key, body):
        return self.do(key, "POST", "/v1/completions", json=body)["choices"][0]["text"]

    def submit(self, key, body):
        headers = {"x-synchronous": "false"}
        return self.do(key, "POST", "/v1/completions", json=body, headers=headers)["id"]

    def upload(self, key, content):
        form = {"files": {"file": ("lines.jsonl", content)}, "data": {"purpose": "batch"}}
        return self.do(key, "POST", "/v1/files", **form)["id"]

    def batch(self, key, bodies):
        line = {"method": "POST", "url": "/v1/completions"}
        lines = (json.dumps(line | {"custom_id": id, "body": body}) for id, body in bodies.items())
        body = {"input_file_id": self.upload(key, "\n".join(lines)), "endpoint": line["url"]}
        return self.do(key, "POST", "/v1/batches", json=body)["id"]

    def key(self, tenant, label):
        return self.do(ADMIN, "POST", f"/admin/tenants/{tenant}/keys", json={"label": label})


def make_tenants(old):
    """Returns the keys that work, and those that don't."""
    withdrawn = old.do(ADMIN, "GET", "/admin/tenants/acme/keys")["keys"][0]
    labelled, revoked = old.key("acme", "ci"), old.key("acme", "leaked")
    for key in withdrawn, revoked:
        old.do(ADMIN, "DELETE", f"/admin/tenants/acme/keys/{key['id']}")
    old.do(ADMIN, "PATCH", "/admin/tenants/acme", json={"max_concurrent": 40})

    old.do(ADMIN, "PUT", "/admin/tenants/late", json={"weight": 3, "tokens_per_minute": 90_000})
    late = old.key("late", None)

    old.do(ADMIN, "PUT", "/admin/tenants/reborn")
    first_life = old.key("reborn", "first life")
    old.text(first_life["key"], completion("Before"))
    old.upload(first_life["key"], "gone with its tenant")
    old.do(ADMIN, "DELETE", "/admin/tenants/reborn")
    old.do(ADMIN, "PUT", "/admin/tenants/reborn", json={"cache": False})
    reborn = old.key("reborn", "second life")
    old.upload(reborn["key"], "kept, with its \N{SNOWMAN}\r\n")
    end_job(old, reborn["key"], completion("After"))

    working = [ACME, SHARER, labelled["key"], late["key"], reborn["key"]]
    return working, [WITHDRAWN, revoked["key"], first_life["key"]]


def end_job(old, key, body):
    token = old.submit(key, body)
    poll = {"path": "/v1/completions", "method": "POST", "headers": {"x-starting-token": token}}
    old.server.job_result(key, token)
    if body.get("stream"):
        eventually(lambda: "[DONE]" in old.do(key, **poll))
    old.read(key, **poll)


def end_jobs(old):
    end_job(old, ACME, completion("Whole"))
    end_job(old, ACME, completion("Streamed", stream=True))

    headers = {"x-synchronous": "false", "idempotency-key": "only-once"}
    once = old.read(ACME, "/v1/completions", "POST", json=completion("Once"), headers=headers)
    old.server.job_result(ACME, once["id"])

    body = {"input": "Stored", "max_output_tokens": 16, "temperature": 0}
    old.read(ACME, f"/v1/responses/{old.do(ACME, 'POST', '/v1/responses', json=body)['id']}")

    batch = old.batch(ACME, {"good": completion("Line"), "bad": {"prompt": None}})
    counts = old.server.batch_result(ACME, batch)["request_counts"]
    assert (counts["completed"], counts["failed"]) == (1, 1)
    old.read(ACME, f"/v1/batches/{batch}")


def fill(server):
    """Returns the contents of answers.json."""
    old = Recorder(server)
    server.scale(1)
    working, refused = make_tenants(old)
    end_jobs(old)
    asked = {"disk": (ACME, DOCUMENT), "shared": (SHARER, "Shared"), "queued": (ACME, "Queued")}
    cases = {
        name: {"key": key, "body": completion(prompt), "text": old.text(key, completion(prompt))}
        for name, (key, prompt) in asked.items()
    }
    query = old.do(ACME, "POST", "/v1/cache/query", json={"prompts": [DOCUMENT]})
    cases["disk"]["cached_tokens"] = query["results"][0]["cached_tokens"]

    # The replica leaves its blocks on disk, and without it no job can end.
    replica = psutil.Process(server.replicas()[0]["pid"])
    server.scale(0)
    replica.wait(90)
    queued = cases["queued"]
    queued["token"] = old.submit(ACME, queued["body"])
    queued["batch"] = old.batch(ACME, {"queued": queued["body"]})

    for name in old.read(ADMIN, "/admin/tenants")["tenants"]:
        old.read(ADMIN, f"/admin/tenants/{name}/keys")
    old.read(ADMIN, "/admin/usage?by=day&by=key")
    for key in refused:
        old.read(key, "/v1/usage", status=401)
    for key in working:
        old.read(key, "/v1/usage")
    for key in ACME, working[-1]:
        for file in old.read(key, "/v1/files")["data"]:
            old.read(key, f"/v1/files/{file['id']}/content")
    keys = {"declared": ACME, "withdrawn": WITHDRAWN}
    return {"config": CONFIG, "keys": keys, **cases, "reads": old.reads}


def main(commit):
    fixture = Path(__file__).with_name(commit)
    with tempfile.TemporaryDirectory() as scratch:
        code, folder, port = Path(scratch, "code"), Path(scratch, "cluster"), free_port()
        command = install(commit, code)
        (code / "sitecustomize.py").write_text(FUTURE_CLOCK)
        save_model(folder / "model")
        command += ["serve", "--no-ray-dashboard", write_config(folder, port, proxy=True, **CONFIG)]
        with StoredCluster(command, folder, port, ADMIN, {"PYTHONPATH": str(code)}) as server:
            answers = fill(server)
        with embedded_data(folder / "state") as client:
            dumped = dump(client)
        shutil.rmtree(folder / "state/redis")
        for name in "model", "state":
            shutil.copytree(folder / name, fixture / name)
    for name, content in ("answers", answers), ("redis", dumped):
        (fixture / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
    for file in fixture.rglob("*"):
        assert file.is_dir() or os.fsencode(scratch) not in file.read_bytes(), f"{file} has a path"


if __name__ == "__main__":
    main(*sys.argv[1:])
