"""Requests generated from our own OpenAPI document, valid and not, never get a 500."""

import subprocess
from pathlib import Path

import pytest

from tests.servers import Server
from tests.tools.test_tools import TOOLS, pytestmark  # noqa: F401


@pytest.mark.timeout(1500)
def test_no_request_gets_a_server_error(tmp_path, tiny_model):
    config = {"model": str(tiny_model), "admin_key": "secret", "shared": {"replicas": 1}}
    config["tenant_defaults"] = {"max_context": 256, "queue_timeout": 20}
    with Server.configured(tmp_path, engine={"threads": 1}, **config) as server:
        command = [Path(TOOLS, "schemathesis"), "run", f"{server.url}/openapi.json", "--seed=1"]
        command += ["-H", "Authorization: Bearer secret", "--checks=not_a_server_error"]
        command += ["--max-examples=30", "--suppress-health-check=all", "--continue-on-failure"]
        # 503 is what this route is for.
        subprocess.run([*command, "--exclude-path=/ready"], cwd=tmp_path, check=True)
        assert '"status": 500' not in server.log.read_text()
