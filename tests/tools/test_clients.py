"""Agents and SDKs, unmodified, each complete a tool loop. `make test-tools` installs them.

The cluster is real, but the model is a tiny one whose output `scripted/` dictates: no model that
runs here can follow these agents' prompts.
"""

import json
import os
import shutil
import subprocess
from itertools import count
from pathlib import Path

import pytest

from tests.servers import ROOT, Server, eventually
from tests.tiny import save_tiny_model

HERE = Path(__file__).parent
CLIENTS = Path(os.environ.get("WARMFRONT_CLIENTS", ""))
TASK = "What does note.txt say? " + "Read it with your tool, and tell me its exact words. " * 40
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
CODEX = """
model = "tiny"
model_provider = "warmfront"
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.warmfront]
name = "Warmfront"
base_url = "{url}/v1"
env_key = "WARMFRONT_KEY"
"""
_tenants = count()

pytestmark = [
    pytest.mark.skipif(
        not CLIENTS.name, reason="WARMFRONT_CLIENTS is unset: run `make test-tools`"
    ),
    pytest.mark.timeout(600),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory, real_model):
    folder = tmp_path_factory.mktemp("clients")
    model = save_tiny_model(folder / "model", vocab_size=49152, max_position_embeddings=131_072)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(real_model / name, model)
    config = {"model": str(model), "served_model_name": "tiny", "admin_key": "made-up"}
    config |= {"chat_template": "chatml-tools.jinja", "shared": {"replicas": 1}}
    env = {"PYTHONPATH": os.pathsep.join(map(str, [HERE / "scripted", ROOT]))}
    with Server.configured(folder, env, gateway={"stream_keepalive": 1}, **config) as server:
        yield server


class Loop:
    """A new tenant, an empty home folder, and a file whose secret only a tool can tell."""

    def __init__(self, server, folder):
        self.server, self.home, self.work = server, folder / "home", folder / "work"
        self.tenant = f"team-{(number := next(_tenants))}"
        server.http.put(f"/admin/tenants/{self.tenant}", json={}).raise_for_status()
        self.key = server.http.post(f"/admin/tenants/{self.tenant}/keys").json()["key"]
        self.secret = f"secret-{7001 + number}"
        self.home.mkdir()
        self.work.mkdir()
        (self.work / "note.txt").write_text(self.secret)
        (self.work / "task.txt").write_text(TASK)

    def run(self, command, tool, arguments, **env):
        call = {"name": tool, "arguments": arguments}
        (self.server.folder / "call.json").write_text(json.dumps(call))
        path = os.pathsep.join([str(Path(shutil.which("node")).parent), os.defpath])
        env |= {"HOME": str(self.home), "PATH": path, **QUIET}
        given = {"cwd": self.work, "env": env, "stdin": subprocess.DEVNULL, "timeout": 240}
        done = subprocess.run(command, capture_output=True, text=True, **given)
        assert f"It says {self.secret}." in done.stdout, done.stdout + done.stderr
        assert done.returncode == 0, done.stderr
        first, second = eventually(lambda: len(turns := self.turns()) >= 2 and turns[-2:])
        share = second["cached_tokens"] / (first["prompt_tokens"] + first["completion_tokens"])
        print(f"{share:.1%} of a first turn with {first['prompt_tokens']} prompt tokens was cached")
        assert share >= 0.95

    def turns(self):
        lines = (line for line in self.server.log.read_text().splitlines() if self.tenant in line)
        events = (json.loads(line[line.index("{") :]) for line in lines if '"request"' in line)
        return [e for e in events if (e["tenant"], e["status"]) == (self.tenant, 200)]


@pytest.fixture
def loop(server, tmp_path):
    return Loop(server, tmp_path)


def test_codex(loop):
    (loop.home / ".codex").mkdir()
    (loop.home / ".codex/config.toml").write_text(CODEX.format(url=loop.server.url))
    command = [CLIENTS / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", TASK]
    loop.run(command, "exec_command", {"cmd": "cat note.txt"}, WARMFRONT_KEY=loop.key)


def test_claude_code(loop):
    env = {"ANTHROPIC_BASE_URL": loop.server.url, "ANTHROPIC_AUTH_TOKEN": loop.key}
    env |= {"ANTHROPIC_MODEL": "tiny", "ANTHROPIC_DEFAULT_HAIKU_MODEL": "tiny"}
    command = [CLIENTS / "node_modules/.bin/claude", "--print", TASK]
    loop.run(command, "Read", {"file_path": str(loop.work / "note.txt")}, **env)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_the_vercel_ai_sdk(loop, api):
    script = shutil.copy(HERE / "clients/vercel.js", CLIENTS)  # beside its packages
    loop.run(["node", script, api, loop.server.url, loop.key], "read", {"path": "note.txt"})


@pytest.mark.parametrize(
    ("client", "api"),
    [
        ("anthropic", "messages"),
        *(("litellm", api) for api in ("chat", "messages")),
        *(("langchain", api) for api in ("chat", "responses", "messages")),
    ],
)
def test_a_python_client(loop, client, api):
    command = [CLIENTS / "bin/python", HERE / "clients/loops.py", client, api]
    loop.run([*command, loop.server.url, loop.key], "read", {"path": "note.txt"})
