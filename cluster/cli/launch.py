"""`warmfront serve`: check what can be checked, start the cluster, and stop it cleanly.

`serve run` does the middle part too, but keeps waiting after a failed start.
"""

import contextlib
import json
import logging
import shlex
import signal
import socket
import sys
import time
from functools import partial

import ray
from ray import serve
from ray.serve.schema import ApplicationStatusOverview

from actors.protocol import model_of
from actors.replica.names import pool_of
from cluster.cli.configfile import Config
from cluster.cli.model import fetch_if_servable
from cluster.config import APP_NAME
from cluster.control import embedded_redis, ray_serve

AGENT_SECONDS = 90
REFUSAL = "model can't be served: "  # as actors.models.support words it


class LaunchError(RuntimeError):
    pass


def launch(config: Config, dashboard: bool, metrics_port: int | None) -> None:
    """Serve until interrupted."""
    _check_machine(config, metrics_port)
    # Only the default model can stop the start. The others' replicas fetch and judge their own.
    fetch_if_servable(config.settings.source(), config.settings.engine.settings)
    print("Starting Ray, Redis and the replicas...", file=sys.stderr)
    ray.init(
        namespace="serve",
        logging_level=logging.WARNING,
        include_dashboard=dashboard,
        _metrics_export_port=metrics_port,
    )
    for stop in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:  # after Ray has set its own
        signal.signal(stop, signal.default_int_handler)
    try:
        ray_serve.deploy_config(config.serve)
        _wait_until_ready()
        print(_welcome(config), flush=True)
        while True:
            time.sleep(3600)
    except KeyboardInterrupt:
        print("Stopping...", file=sys.stderr)
    finally:
        ray_serve.shut_down()


def _check_machine(config: Config, metrics_port: int | None) -> None:
    http, settings = config.serve.http_options, config.settings
    _check_port(http.host, http.port, "--port or http_options")
    embedded_redis.check_version(settings)
    if file := settings.log_file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.open("a").close()
    if not settings.redis_url:
        embedded_redis.lock_state(settings.state_dir).release()
    if metrics_port:
        _wait_for_metrics_port(metrics_port)


def _check_port(host: str, port: int, option: str) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise LaunchError(
            f"can't listen on {host} port {port} ({cause}); choose another with {option}"
        ) from None


def _wait_for_metrics_port(port: int) -> None:
    """Ray can't start without it, and the agent of a Ray that was killed keeps it for a minute."""
    check = partial(_check_port, "0.0.0.0", port, "--metrics-port")
    for waited in range(AGENT_SECONDS):
        with contextlib.suppress(LaunchError):
            check()
            return
        if not waited:
            print(f"Waiting for the metrics port, {port}, to be free...", file=sys.stderr)
        time.sleep(1)
    check()


def _wait_until_ready() -> None:
    """Until every pool is at its target, or at as much of it as can be placed."""
    reported = set[str]()
    while True:
        time.sleep(0.25)
        applications = serve.status().applications
        for name, application in applications.items():
            if name != embedded_redis.APP and not model_of(pool_of(name)):
                check_application(name, application)
        if APP_NAME not in applications or applications[APP_NAME].status != "RUNNING":
            continue
        pools = serve.get_app_handle(APP_NAME).status.remote().result()["pools"]
        pools |= {f"{name} (prefill)": pool["prefill"] for name, pool in pools.items()}
        short = {name: pool for name, pool in pools.items() if pool["ready"] < pool["target"]}
        serving = all(map(model_of, short)) or any(
            pool["ready"] for name, pool in pools.items() if not model_of(name)
        )
        if all(pool["reason"] for pool in short.values()):
            for name in short.keys() - reported:
                print(f"Pool {name} is short: {short[name]['reason']}", file=sys.stderr)
            reported |= short.keys()
            if serving:
                return


def check_application(name: str, application: ApplicationStatusOverview) -> None:
    """Raise if Serve has given up starting it, or if trying again can't help."""
    messages = [d.message for d in application.deployments.values() if d.message]
    reason = ray_serve.last_line(next(iter(messages), application.message))
    if application.status == "DEPLOY_FAILED" or REFUSAL in reason:
        what = f"pool {pool}" if (pool := pool_of(name)) else name
        raise LaunchError(f"{what} failed: {reason}")


def _welcome(config: Config) -> str:
    http, settings = config.serve.http_options, config.settings
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(http.host, http.host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{http.port}"
    body = {"model": settings.model_names[0], "prompt": "Once upon a time", "max_tokens": 16}
    key = ' -H "Authorization: Bearer $WARMFRONT_ADMIN_KEY"' if settings.admin_key else ""
    return (
        f"\nWarmfront is ready at {url}\nIts dashboard is {url}/dashboard\n"
        f"Its Ray address, for a handle, is {ray.get_runtime_context().gcs_address}\n\n"
        f"  curl {url}/v1/completions{key} -H 'Content-Type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}\n"
    )
