"""Usage, for the operator and for each tenant."""

import csv
import io
from datetime import date
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import AfterValidator, Field

from cluster.api.access import CallingTenant, Cluster
from cluster.api.envelope import json_response
from cluster.tenants.usage import METRICS, Grouping
from cluster.validation import Model

routes = APIRouter()


class UsageQuery(Model):
    by: Annotated[list[Grouping], AfterValidator(lambda by: list(dict.fromkeys(by)))] = Field(
        default_factory=list
    )
    start: date = date.min
    end: date = date.max
    format: Literal["json", "csv"] = "json"


Asked = Annotated[UsageQuery, Query()]


@routes.get("/admin/usage")
async def all_usage(query: Asked, cluster: Cluster) -> Response:
    rows = await cluster.meter.report(
        cluster.registry.tenants, query.by, query.start, query.end, everyone=True
    )
    return _respond(rows, query)


@routes.get("/v1/usage")
async def own_usage(query: Asked, tenant: CallingTenant, cluster: Cluster) -> Response:
    rows = await cluster.meter.report([tenant.name], query.by, query.start, query.end)
    return _respond(rows, query)


def _respond(rows: list[dict[str, Any]], query: UsageQuery) -> Response:
    if query.format == "csv":
        # Names, days and key ids start with a letter or a digit, so none is a formula.
        text = io.StringIO()
        writer = csv.DictWriter(text, ["tenant", *query.by, *METRICS])
        writer.writeheader()
        writer.writerows(rows)
        return Response(text.getvalue(), media_type="text/csv")
    tenants: dict[str, dict[str, Any]] = {}
    for row in rows:
        totals = tenants.setdefault(row.pop("tenant"), dict.fromkeys(METRICS, 0))
        totals.update({metric: totals[metric] + row[metric] for metric in METRICS})
        if query.by:
            totals.setdefault("groups", []).append(row)
    return json_response({"tenants": tenants})
