"""Usage, for the operator and for each tenant."""

import csv
import io
import json
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import AfterValidator, Field

from cluster.api.access import CallingTenant, Cluster
from cluster.api.parsing import TenantRoute
from cluster.services import Services
from cluster.tenants.usage import METRICS, Grouping
from cluster.validation import Model

routes = APIRouter(route_class=TenantRoute)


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
    return await _report(cluster, query, cluster.registry.tenants, everyone=True)


@routes.get("/v1/usage")
async def own_usage(query: Asked, tenant: CallingTenant, cluster: Cluster) -> Response:
    return await _report(cluster, query, [tenant.name], everyone=False)


async def _report(
    cluster: Services, query: UsageQuery, names: Iterable[str], *, everyone: bool
) -> Response:
    default, budgets = cluster.registry.models[""].name, cluster.budgets
    rows = await cluster.meter.report(
        names, query.by, query.start, query.end, everyone=everyone, default_model=default
    )
    if query.format == "csv":
        text = io.StringIO()
        writer = csv.DictWriter(text, ["tenant", *query.by, *METRICS])
        writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
        return Response(text.getvalue(), media_type="text/csv")
    tenants: dict[str, dict[str, Any]] = {}
    for row in rows:
        totals = tenants.setdefault(row.pop("tenant"), dict.fromkeys(METRICS, 0))
        totals.update({metric: totals[metric] + row[metric] for metric in METRICS})
        if query.by:
            totals.setdefault("groups", []).append(row)
    await budgets.refresh()
    for name, totals in tenants.items():
        if budget := budgets.describe(name):
            totals["budget"] = budget
    return Response(json.dumps({"tenants": tenants}, default=float), media_type="application/json")


def _cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # A model's name, which a spreadsheet would run as a formula.
    return f"{value.normalize():f}" if isinstance(value, Decimal) else value
