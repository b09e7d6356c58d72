"""Deploying, scaling and inspecting Serve applications. Every call here blocks.

Only this module and `actors.replica.discovery` use Serve's private client.
"""

import json
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._common.network_utils import build_address  # type: ignore[attr-defined]
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR
from ray.serve._private.common import DeploymentID
from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from actors.config import EngineSettings, ModelSource
from actors.replica.names import pool_of
from cluster.control.hardware import Node, threads_of

ON_HEAD = {"node:__internal_head__": 0.001}
_STAMP, _MODEL, _CORES = "WARMFRONT_SETTINGS", "WARMFRONT_MODEL", "WARMFRONT_CORES"
_UNPLACED = "to be scheduled"  # as Serve words it, after 30 s

_ENVIRONMENT = {
    # Together these halve the cost of a call and of a streamed message.
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",  # or every process wakes ten times a second
    "RAY_worker_niceness": "0",
    "TRANSFORMERS_VERBOSITY": "error",
}


@dataclass(frozen=True)
class Deployed:
    """One deployment, as Serve's controller sees it."""

    stamp: str | None  # of the release and the settings that it was deployed with
    source: ModelSource | None  # of a pool
    threads: int  # of each replica of a pool, or 0 for auto
    ranks: int
    target: int
    pids: list[int]  # of its running replicas
    starting: bool  # whether any is still to run
    failed: bool  # Serve has given up starting it
    unplaced: bool  # Ray has long found no node for a replica
    trouble: str | None


def options(
    drain_seconds: float,
    *,
    num_cpus: float = 0,
    stamp: str = "",
    source: ModelSource | None = None,
    engine: EngineSettings | None = None,
    **actor: Any,
) -> dict[str, Any]:
    """The options that all our deployments share. Serve's own let five calls in at a time."""
    notes = {_STAMP: stamp, _MODEL: json.dumps(astuple(source)) if source else ""}
    notes |= {_CORES: json.dumps([engine.threads, engine.tensor_parallel])} if engine else {}
    notes |= (
        {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: "actors.replica.launch.own_engine"} if source else {}
    )
    environment = {"env_vars": _ENVIRONMENT | notes}
    return {
        "ray_actor_options": {"num_cpus": num_cpus, "runtime_env": environment, **actor},
        "max_ongoing_requests": 100_000,
        "health_check_period_s": 1,
        "health_check_timeout_s": 10,
        "graceful_shutdown_timeout_s": drain_seconds,
        "graceful_shutdown_wait_loop_s": 0.5,
        "logging_config": {"enable_access_log": False},
    }


def deploy(name: str, application: serve.Application) -> None:
    """Start an application, or replace all its replicas, without waiting for them."""
    target = serve.RunTarget(application, name, route_prefix=None, external_scaler_enabled=True)
    serve.run_many([target], wait_for_applications_running=False)


def deploy_config(config: ServeDeploySchema) -> None:
    """What `serve run` does with a config file, with a quieter controller."""
    serve.start(
        proxy_location=config.proxy_location,
        http_options=config.http_options.model_dump(),
        grpc_options=config.grpc_options.model_dump(),
        logging_config=config.logging_config or {"log_level": "WARNING"},
        tracing_config=config.tracing_config,
        controller_options=config.controller_options,
    )
    _client().deploy_apps(config)


def shut_down() -> None:
    """Serve ends its controller by killing it, which Ray would report as that of a failed task."""
    worker: Any = ray._private.worker
    show = worker.print_to_stdstream

    def unless_expected(data: dict[str, Any], ignore_prefix: bool) -> None:
        if not all(line.startswith("Task ServeController.") for line in data["lines"]):
            show(data, ignore_prefix)

    worker.print_to_stdstream = unless_expected
    serve.shutdown()
    ray.shutdown()


def scale(name: str, deployment: str, replicas: int) -> None:
    """Unlike deploying again, this leaves the other replicas as they are."""
    controller = _client()._controller
    ray.get(controller.update_deployment_replicas.remote(DeploymentID(deployment, name), replicas))


def delete(name: str) -> None:
    serve.delete(name, _blocking=False)


def deployments() -> dict[tuple[str, str], Deployed]:
    """Every deployment, by (application, deployment). One that is being deleted isn't listed."""
    return {
        (name, deployment): _deployed(details)
        for name, application in _applications().items()
        for deployment, details in application["deployments"].items()
    }


def is_deleting() -> bool:
    """Whether any application is, and so is about to free its devices."""
    return any(each["status"] == "DELETING" for each in _applications().values())


def is_draining() -> bool:
    """Whether the replica that asks is being stopped. Serve says so only after its last call."""
    own = serve.get_replica_context()
    with suppress(KeyError):  # while the application is being built or deleted
        replicas = _applications()[own.app_name]["deployments"][own.deployment]["replicas"]
        states = {each["replica_id"]: each["state"] for each in replicas}
        return bool(states[own.replica_id.unique_id] == "STOPPING")
    return False


def own_listener(app: str | None = None) -> HTTPOptions | None:
    """Where gateways must listen themselves. None if Serve's proxy is on, or Serve is off."""
    client: Any = ray.is_initialized() and _get_global_client(raise_if_no_controller_running=False)
    if not client or ray.get(client._controller.get_proxy_location.remote()) != "Disabled":
        return None
    http: HTTPOptions = ray.get(client._controller.get_http_config.remote())
    routes = {name: each["route_prefix"] for name, each in _applications().items() if name == app}
    if None in routes.values():  # It is for the handle alone.
        return None
    if http.request_timeout_s or set(routes.values()) - {"/"}:
        raise ValueError("route_prefix and request_timeout_s need Serve's proxy, which is Disabled")
    return http


def session_folder() -> Path:
    """This cluster's own, on this node."""
    node: Any = ray._private.worker._global_node
    return Path(node.get_session_dir_path())


def nodes() -> list[Node]:
    """Asks Ray, since the asking process itself sees no GPU."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def metrics_exporters() -> tuple[dict[str, str], dict[str, str]]:
    """Each node's URL by its id, and the headers that they ask for."""
    urls = {
        node[
            "NodeID"
        ]: f"http://{build_address(node['NodeManagerAddress'], node['MetricsExportPort'])}"
        for node in ray.nodes()
        if node["Alive"]
    }
    return urls, get_auth_headers_if_auth_enabled({})


def free_cpus() -> float:
    return float(ray.available_resources().get("CPU", 0))


def share_of_cores(ranks: int) -> int:
    """A replica's part of this node's cores, beside the replicas that all pools should have."""
    pools = [each for (app, _), each in deployments().items() if pool_of(app) and not each.failed]
    fixed = sum(pool.target * pool.threads for pool in pools)
    automatic = sum(pool.target * pool.ranks for pool in pools if not pool.threads)
    cores = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in ray.nodes() if n["Alive"]}
    here = cores[ray.get_runtime_context().get_node_id()]
    return threads_of(ranks, here, sum(cores.values()), fixed, automatic)


def _deployed(details: dict[str, Any]) -> Deployed:
    actor = details["deployment_config"]["ray_actor_options"]
    notes = actor.get("runtime_env", {}).get("env_vars", {})
    failed, message = details["status"] == "DEPLOY_FAILED", details["message"].strip()
    troubled = failed or any(sign in message for sign in ("Error", _UNPLACED))
    threads, ranks = json.loads(notes.get(_CORES, "[0, 1]"))
    return Deployed(
        stamp=notes.get(_STAMP),
        source=ModelSource(*json.loads(notes[_MODEL])) if notes.get(_MODEL) else None,
        threads=threads,
        ranks=ranks,
        target=details["target_num_replicas"],
        pids=[r["pid"] for r in details["replicas"] if r["state"] == "RUNNING"],
        starting=any(replica["state"] == "STARTING" for replica in details["replicas"]),
        failed=failed,
        unplaced=_UNPLACED in message,
        trouble=last_line(message) if troubled else None,
    )


def last_line(message: str) -> str:
    """Of one of Serve's messages, which ends in a traceback if there was an exception."""
    return message.strip().rpartition("\n")[2]


def _applications() -> Any:
    return _client().get_serve_details()["applications"]


def _client() -> Any:
    return _get_global_client()
