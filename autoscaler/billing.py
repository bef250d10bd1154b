"""What a cluster is billed for, as the fleet tells each job. Prices are dollars an hour, and times count from 1970."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

LINUX = "Linux/UNIX"


class Product(NamedTuple):
    """Spot prices differ by zone and on-demand ones do not, so only a spot product has one."""

    instance_type: str
    spot_zone: str | None = None
    terms: str = LINUX

    def __str__(self) -> str:
        market = f"spot in {self.spot_zone}" if self.spot_zone else "on demand"
        return f"{self.instance_type} {market}" + f" ({self.terms})" * (self.terms != LINUX)

    @property
    def on_demand(self) -> Product:
        return self._replace(spot_zone=None)


@dataclass(frozen=True)
class Quote:
    """A product's prices until `as_of`. Each change is a time and the price from then on, oldest first."""

    changes: tuple[tuple[float, float], ...]
    as_of: float = math.inf

    @property
    def price(self) -> float:
        return self.changes[-1][1]

    def cost(self, start: float, end: float) -> float:
        """What one instance costs between the two times, as far as prices are known."""
        dollars = 0.0
        for since, price in reversed(self.changes):  # The time asked about is mostly recent.
            if since < end:
                dollars += price * (end - max(start, since)) / 3600
                end = since
            if end <= start:
                break
        return dollars


class Instance(NamedTuple):
    id: str
    address: str | None
    product: Product
    launched: float
    head: bool = False
    zone: str | None = None


@dataclass(frozen=True)
class Billing:
    """`listed_at` is None until AWS has said which instances there are. `problem` is why it last failed to answer."""

    idle_timeout: float
    most_nodes: int
    listed_at: float | None = None
    instances: tuple[Instance, ...] = ()
    quotes: Mapping[Product, Quote] = field(default_factory=dict)
    problem: str | None = None
