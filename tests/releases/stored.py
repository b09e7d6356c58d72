"""What the fixtures' maker and their test share: Redis as JSON, and a cluster that may be idle."""

import contextlib

import httpx
import redis

from tests.servers import RedisServer, Server, eventually


class StoredCluster(Server):
    """It counts as started without a replica, since a fixture's pool is scaled to none."""

    def wait_until_ready(self):
        def answers():
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/admin/usage").is_success

        eventually(answers, 240)

    def scale(self, replicas):
        self.http.patch("/admin/pools/shared", json={"replicas": replicas}).raise_for_status()
        eventually(lambda: len(self.replicas()) == replicas, 240)

    def ask(self, key, method, path, headers=None, **more):
        headers = {"authorization": f"Bearer {key}"} | (headers or {})
        response = self.http.request(method, path, headers=headers, **more)
        is_json = response.headers.get("content-type") == "application/json"
        return {
            "status": response.status_code,
            "body": response.json() if is_json else response.text,
        }

    def job_result(self, key, token):
        """Once the job has ended."""

        def ended():
            answer = self.ask(key, "POST", "/v1/completions", {"x-starting-token": token})
            return answer["status"] != 202 and answer

        return eventually(ended)

    def batch_result(self, key, id):
        """Once the batch has ended."""

        def ended():
            batch = self.ask(key, "GET", f"/v1/batches/{id}")["body"]
            return batch["status"] not in ("validating", "in_progress", "finalizing") and batch

        return eventually(ended)


@contextlib.contextmanager
def embedded_data(state_dir):
    """A client of what the embedded Redis keeps in `state_dir`, while no cluster is running."""
    (state_dir / "redis").mkdir(exist_ok=True)
    server = RedisServer(state_dir / "redis")
    server._options += ["--appendonly", "yes"]

    def loaded():
        with contextlib.suppress(redis.BusyLoadingError):
            return client.ping()

    try:
        client = redis.Redis.from_url(server.start().url, decode_responses=True, protocol=2)
        eventually(loaded)
        yield client
        server.process.terminate()  # It writes its log to disk first.
        server.process.wait()
    finally:
        server.stop()


def dump(client):
    """Every key, in a form that no version of Redis owns."""

    def stream(name):
        groups = client.xinfo_groups(name)
        return {
            "entries": client.xrange(name),
            "groups": {
                group["name"]: {
                    "last_delivered": group["last-delivered-id"],
                    "pending": client.xpending_range(name, group["name"], "-", "+", 1000),
                }
                for group in groups
            },
        }

    readers = {
        "string": client.get,
        "hash": client.hgetall,
        "list": lambda name: client.lrange(name, 0, -1),
        "set": lambda name: sorted(client.smembers(name)),
        "zset": lambda name: dict(client.zrange(name, 0, -1, withscores=True)),
        "stream": stream,
    }
    keys = {}
    for name in sorted(client.keys()):
        if (kind := client.type(name)) != "none":  # or it has just expired
            keys[name] = {"type": kind, "ttl_ms": client.pttl(name), "value": readers[kind](name)}
    return {"saved_at_ms": _now_ms(client), "keys": keys}


def restore(client, dumped):
    """As if no time had passed on Redis's clock since the dump."""
    passed = _now_ms(client) - dumped["saved_at_ms"]
    for name, key in dumped["keys"].items():
        value = key["value"]
        match key["type"]:
            case "string":
                client.set(name, value)
            case "hash":
                client.hset(name, mapping=value)
            case "list":
                client.rpush(name, *value)
            case "set":
                client.sadd(name, *value)
            case "zset":
                later = passed if name.endswith(":expiries") else 0  # Those scores are its times.
                client.zadd(name, {member: score + later for member, score in value.items()})
            case "stream":
                _restore_stream(client, name, **value)
        if key["ttl_ms"] >= 0:
            client.pexpire(name, key["ttl_ms"])


def _restore_stream(client, name, entries, groups):
    for id, fields in entries:
        client.xadd(name, fields, id)
    for group, state in groups.items():
        client.xgroup_create(name, group, state["last_delivered"], mkstream=True)
        for held in state["pending"]:
            ids, idle = [held["message_id"]], held["time_since_delivered"]
            client.xclaim(name, group, held["consumer"], 0, ids, idle=idle, force=True)


def _now_ms(client):
    seconds, microseconds = client.time()
    return 1000 * seconds + microseconds // 1000
