"""The Serve application: `import_path: cluster.app:build`."""

from typing import Any

from ray import serve

from cluster.config import Settings
from cluster.errors import builtin_errors
from cluster.gateway import Gateway
from cluster.pools import control
from cluster.pools.supervisor import Supervisor


def build(args: dict[str, Any]) -> serve.Application:
    with builtin_errors():
        settings = Settings.parse(args)
    source = settings.source()
    options = control.options(settings.drain_timeout)
    # New gateways start before the old ones drain. Two supervisors would undo each other's work.
    supervisor = serve.deployment(Supervisor).options(**options).bind(settings, source)
    gateway = serve.deployment(Gateway).options(
        num_replicas=settings.gateway.replicas, max_surge_percent=100, **options
    )
    return gateway.bind(settings, source, supervisor)
