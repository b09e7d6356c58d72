"""Reads a Serve config file, and says where it is wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema, ServeDeploySchema

from cluster.config import APP_NAME, Settings
from cluster.validation import locate, suggest

IMPORT_PATHS = ("cluster.app:build", "cluster.app.build")
Where = Sequence[str | int]


class ConfigError(ValueError):
    pass


@dataclass(frozen=True)
class Config:
    serve: ServeDeploySchema
    settings: Settings


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value} appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


def read_config(path: Path) -> Config:
    try:
        content = path.read_bytes()
        data, tree = yaml.load(content, _Loader), yaml.compose(content, _Loader)
    except OSError as error:
        raise ConfigError(f"can't read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " (the file has a no-break space)" if "\xa0".encode() in content else ""
        raise ConfigError(f"{path}, line {line}: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} isn't text in UTF-8 or UTF-16; save it as UTF-8") from None

    def wrong(where: Where, problem: str, skip: int = 0) -> ConfigError:
        named = "".join(f"{part}: " for part in [".".join(map(str, where[skip:]))] if part)
        return ConfigError(f"{path}, line {_line(tree, where)}: {named}{problem}")

    def check_keys(where: Where, section: object, schema: type[BaseModel]) -> None:
        """Serve itself ignores keys that it doesn't know."""
        for key in section if isinstance(section, dict) else ():
            if key not in schema.model_fields:
                hint = "; it belongs under `args`" if key in Settings.model_fields else ""
                raise wrong(
                    [*where, key], "unknown key" + (hint or suggest(key, schema.model_fields))
                )

    if not isinstance(data, dict):
        raise wrong([], "should be a Serve config, with `applications`")
    check_keys([], data, ServeDeploySchema)
    check_keys(["http_options"], data.get("http_options"), HTTPOptionsSchema)
    listed = data.get("applications")
    for index, application in enumerate(listed if isinstance(listed, list) else []):
        check_keys(["applications", index], application, ServeApplicationSchema)
    try:
        serve = ServeDeploySchema.model_validate(data)
    except ValidationError as error:
        raise wrong(*locate(error.errors())) from None
    ours = [i for i, each in enumerate(serve.applications) if each.import_path in IMPORT_PATHS]
    if not ours:
        raise wrong(["applications"], f"none has `import_path: {IMPORT_PATHS[0]}`")
    if ours[1:]:
        problem = "a Ray cluster runs only one Warmfront application; put more models in `models`"
        raise wrong(["applications", ours[1]], problem)
    here: Where = ["applications", index := ours[0]]
    if serve.applications[index].name != APP_NAME:
        raise wrong([*here, "name"], f"should be {APP_NAME}")
    if serve.proxy_location == "Disabled" and serve.applications[index].route_prefix:
        # The gateways then listen themselves.
        if serve.applications[index].route_prefix != "/":
            raise wrong([*here, "route_prefix"], "needs Serve's proxy, which is Disabled")
        if serve.http_options.request_timeout_s:
            raise wrong(
                ["http_options", "request_timeout_s"], "needs Serve's proxy, which is Disabled"
            )
    args = serve.applications[index].args
    try:
        settings = Settings.model_validate(args)
    except ValidationError as error:
        where, problem = locate(error.errors())
        raise wrong([*here, "args", *where], problem, skip=3) from None
    _hash_keys(args, settings)
    return Config(serve, settings)


def _hash_keys(args: dict[str, Any], settings: Settings) -> None:
    """Ray logs an application's arguments, and shows them in its dashboard."""
    args["admin_key"] = settings.admin_key
    args |= {"metrics_key": settings.metrics_key} if settings.metrics_key else {}
    for name, tenant in settings.tenants.items():
        if tenant.api_keys:
            args["tenants"][name] = args["tenants"][name] | {"api_keys": tenant.api_keys}


def _line(node: yaml.Node | None, where: Where) -> int:
    """The line of the deepest part of `where` that the file has."""
    line = 0
    for part in ".".join(map(str, where)).split("."):
        if isinstance(node, yaml.MappingNode):
            children = {str(key.value): (key, value) for key, value in node.value}
        elif isinstance(node, yaml.SequenceNode):
            children = {str(index): (item, item) for index, item in enumerate(node.value)}
        else:
            break
        if part not in children:
            break
        marker, node = children[part]
        line = marker.start_mark.line
    return line + 1
