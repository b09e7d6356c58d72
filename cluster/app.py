"""The Serve application: `import_path: cluster.app:build`."""

from typing import Any

from ray import serve

from cluster.api.access import is_loopback
from cluster.config import Settings
from cluster.control import embedded_redis, ray_serve
from cluster.control.supervisor import Supervisor
from cluster.errors import builtin_errors
from cluster.gateway import Gateway


def build(args: dict[str, Any]) -> serve.Application:
    with builtin_errors():
        settings = Settings.parse(args)
    embedded_redis.check_version(settings)
    source = settings.source()
    options = ray_serve.options(settings.drain_timeout)
    # New gateways start before the old ones drain. Two supervisors would undo each other's work.
    supervisor = serve.deployment(Supervisor).options(**options).bind(settings, source)
    if (http := ray_serve.own_listener()) and is_loopback(
        http.host or ""
    ):  # or nobody could reach it
        options = ray_serve.options(settings.drain_timeout, resources=ray_serve.ON_HEAD)
    gateway = serve.deployment(Gateway).options(
        num_replicas=settings.gateway.replicas, max_surge_percent=100, **options
    )
    return gateway.bind(settings, source, supervisor)
