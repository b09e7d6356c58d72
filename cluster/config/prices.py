"""The config's `prices` section."""

from decimal import Decimal
from typing import Annotated, NamedTuple

from pydantic import Field

from cluster.config.tenants import ServiceTier
from cluster.validation import Model, Number

Price = Annotated[Number, Field(ge=0, le=1e12)]


def exact(number: float) -> Decimal:
    """The number as it was written, rather than the nearest binary fraction."""
    return Decimal(repr(number))


class TokenPrices(NamedTuple):
    """Per million tokens."""

    input: Decimal = Decimal(0)
    cached_input: Decimal = Decimal(0)
    output: Decimal = Decimal(0)


class Prices(Model):
    input: Price = 0
    cached_input: Price | None = None
    output: Price = 0
    service_tiers: dict[ServiceTier, Price] = Field(default_factory=dict)  # factors

    def at(self, tier: ServiceTier) -> TokenPrices:
        cached = self.input if self.cached_input is None else self.cached_input
        factor = exact(self.service_tiers.get(tier, 1))
        return TokenPrices(*(exact(each) * factor for each in (self.input, cached, self.output)))
