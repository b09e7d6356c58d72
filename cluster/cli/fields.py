"""Fields on the command line, which are written as in the config."""

import json
from collections.abc import Collection
from typing import Annotated, Any

import typer
import yaml

from cluster.cli.client import fail

Assignments = Annotated[
    list[str] | None, typer.Argument(metavar="[FIELD=VALUE]...", help="Values are YAML.")
]


def parse_fields(assignments: list[str] | None, text: Collection[str] = ()) -> dict[str, Any]:
    """Those named in `text` are taken as they are, since YAML would read a number in `1234`."""
    fields = {}
    for assignment in assignments or []:
        name, equals, value = assignment.partition("=")
        try:
            parsed = value if name in text and value != "null" else yaml.safe_load(value)
            fields[name] = json.loads(json.dumps(parsed, allow_nan=False))
        except (yaml.YAMLError, TypeError, ValueError):
            equals = ""
        if not equals:
            fail(f"{name}: should be FIELD=VALUE, with the value as in the config")
    return fields


def print_fields(fields: dict[str, Any]) -> None:
    print(yaml.safe_dump(fields, sort_keys=False), end="")
