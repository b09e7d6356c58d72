"""Each tenant's `budget_per_month`, against what this gateway knows it to have spent."""

import contextlib
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from cache.connection import REDIS_ERRORS
from cluster.config.prices import exact
from cluster.config.tenants import UNLIMITED
from cluster.errors import BudgetError
from cluster.tenants.records import Tenant
from cluster.tenants.registry import Registry
from cluster.tenants.usage import Meter, this_month


@dataclass
class Budgets:
    registry: Registry
    _meter: Meter

    def refusal(self, tenant: Tenant) -> BudgetError | None:
        budget = tenant.settings.budget_per_month
        if budget == UNLIMITED or self._meter.spent(tenant.name) < exact(budget):
            return None
        return BudgetError(
            f"tenant {tenant.name!r} has spent its budget_per_month of {budget:.15g} for "
            f"{this_month()}; it can go on when the budget is raised or the month ends (UTC)"
        )

    def describe(self, name: str) -> dict[str, Any] | None:
        if not (tenant := self.registry.tenants.get(name)) or not _has_budget(tenant):
            return None
        budget, spent = exact(tenant.settings.budget_per_month), self._meter.spent(name)
        remaining = max(Decimal(0), budget - spent)
        return {"month": this_month(), "limit": budget, "spent": spent, "remaining": remaining}

    async def refresh(self) -> None:
        """While Redis is away, what was last read stands, and our own requests add to it."""
        tenants = filter(_has_budget, self.registry.tenants.values())
        with contextlib.suppress(*REDIS_ERRORS):
            await self._meter.read_spending([tenant.name for tenant in tenants])


def _has_budget(tenant: Tenant) -> bool:
    return tenant.settings.budget_per_month != UNLIMITED
