"""Asks AWS which instances a cluster has and what they cost, in a thread that nobody waits for."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from autoscaler.billing import LINUX, Billing, Instance, Product, Quote
from autoscaler.node_types import AwsCluster

_LIST_EVERY = 10.0
SPOT_KEPT, _ON_DEMAND_KEPT, RETRY_AFTER = 300.0, 24 * 3600.0, 60.0
_HISTORY = 89 * 24 * 3600.0  # EC2 keeps 90 days.
_PRICE_LIST_REGION = "us-east-1"  # One of the few that serve the list, which covers them all.
_LINUX_NAMES = [LINUX, f"{LINUX} (Amazon VPC)"]
_PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "preInstalledSw": "NA",
    "tenancy": "Shared",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}


class PriceBook:
    def __init__(self, cluster: AwsCluster, most_nodes: int) -> None:
        self.billing = Billing(cluster.idle_timeout, most_nodes)
        self.offers: dict[Product, float] = {}  # Today's spot prices of the cluster's types, to choose a zone by.
        self.has_looked = threading.Event()
        self._cluster = cluster
        self._clients: dict[str, Any] = {}
        self._needed_from: dict[Product, float] = {}
        self._due: dict[Product, float] = {}
        self._problems: dict[Product, str] = {}

    def start(self, instance_types: Sequence[str]) -> None:
        threading.Thread(target=self._keep_fresh, args=(instance_types,), daemon=True).start()

    def refresh(self, now: float) -> None:
        """New instances are shown together with their prices, so that a price is never merely late."""
        try:
            instances = tuple(self._instances())
        except Exception as error:
            self.billing = dataclasses.replace(self.billing, problem=_explain("the cluster's instances", error))
            return
        for instance in instances:
            for product in (instance.product, instance.product.on_demand):
                self._needed_from[product] = min(instance.launched, self._needed_from.get(product, math.inf))
        quotes = dict(self.billing.quotes)
        for product, since in self._needed_from.items():
            if now >= self._due.get(product, -math.inf):
                try:
                    quotes[product] = self._quote(product, since, now)
                except Exception as error:  # An odd answer can break its parser in any number of ways.
                    self._problems[product] = _explain(f"the price of {product}", error)
                    self._due[product] = now + RETRY_AFTER
                else:
                    self._problems.pop(product, None)
                    self._due[product] = now + (SPOT_KEPT if product.spot_zone else _ON_DEMAND_KEPT)
        billed = (self._problems[each.product] for each in instances if each.product in self._problems)
        problem = next(billed, None) or next(iter(self._problems.values()), None)
        self.billing = dataclasses.replace(
            self.billing, listed_at=now, instances=instances, quotes=quotes, problem=problem
        )

    def spot_prices(self, instance_types: Sequence[str], now: float) -> dict[Product, float]:
        """The current price of these types in every zone that has them."""
        pages = self._ask(
            "ec2",
            "describe_spot_price_history",
            InstanceTypes=list(instance_types),
            ProductDescriptions=_LINUX_NAMES,
            StartTime=datetime.fromtimestamp(now, UTC),
        )
        rows = sorted(pages.search("SpotPriceHistory"), key=lambda row: row["Timestamp"])
        newest = {Product(row["InstanceType"], row["AvailabilityZone"]): float(row["SpotPrice"]) for row in rows}
        return {product: price for product, price in newest.items() if 0 < price < math.inf}

    def _keep_fresh(self, instance_types: Sequence[str]) -> None:
        offers_due = -math.inf
        while True:
            if instance_types and time.time() >= offers_due:
                offers_due = time.time() + SPOT_KEPT
                with contextlib.suppress(Exception):  # Without prices, zones are tried in the order of cluster.yaml.
                    self.offers = self.spot_prices(instance_types, time.time())
            self.has_looked.set()
            self.refresh(time.time())
            time.sleep(_LIST_EVERY)

    def _instances(self) -> Iterator[Instance]:
        wanted = {"tag:ray-cluster-name": [self._cluster.name], "instance-state-name": ["pending", "running"]}
        filters = [{"Name": name, "Values": values} for name, values in wanted.items()]
        products: dict[Product, Product] = {}  # Equal products share one object, which pickles smaller.
        for found in self._ask("ec2", "describe_instances", Filters=filters).search("Reservations[].Instances[]"):
            market, zone = found.get("InstanceLifecycle"), found["Placement"]["AvailabilityZone"]
            terms = found.get("PlatformDetails", LINUX) if market in (None, "spot") else market
            product = Product(found["InstanceType"], zone if market == "spot" else None, terms)
            yield Instance(
                id=found["InstanceId"],
                address=found.get("PrivateIpAddress"),
                product=products.setdefault(product, product),
                launched=found["LaunchTime"].timestamp(),
                head={"Key": "ray-node-type", "Value": "head"} in found["Tags"],
                zone=zone,
            )

    def _quote(self, product: Product, since: float, now: float) -> Quote:
        if product.terms != LINUX:
            raise LookupError("only plain Linux instances are priced")
        if product.spot_zone:
            return Quote(self._spot_changes(product, max(since, now - _HISTORY)), now)
        return Quote(((-math.inf, self.on_demand_price(product)),))

    def _spot_changes(self, product: Product, since: float) -> tuple[tuple[float, float], ...]:
        """The price changes since that time. EC2 includes the last change before it."""
        pages = self._ask(
            "ec2",
            "describe_spot_price_history",
            InstanceTypes=[product.instance_type],
            AvailabilityZone=product.spot_zone,
            ProductDescriptions=_LINUX_NAMES,
            StartTime=datetime.fromtimestamp(since, UTC),
        )
        changes = {(row["Timestamp"].timestamp(), float(row["SpotPrice"])) for row in pages.search("SpotPriceHistory")}
        if not changes or not all(0 < price < math.inf for _, price in changes):
            raise LookupError("EC2 lists none")
        return tuple(sorted(changes))

    def on_demand_price(self, product: Product) -> float:
        wanted = _PLAIN_LINUX | {"instanceType": product.instance_type, "regionCode": self._cluster.region}
        filters = [{"Type": "TERM_MATCH", "Field": name, "Value": value} for name, value in wanted.items()]
        pages = self._ask("pricing", "get_products", ServiceCode="AmazonEC2", Filters=filters)
        listed = {
            float(dimension["pricePerUnit"]["USD"])
            for item in pages.search("PriceList")
            for term in json.loads(item)["terms"].get("OnDemand", {}).values()
            for dimension in term["priceDimensions"].values()
            if dimension["unit"] == "Hrs"
        }
        if len(prices := [price for price in listed if 0 < price < math.inf]) != 1:
            raise LookupError(f"AWS lists {len(prices) or 'none'}")
        return prices[0]

    def _ask(self, service: str, operation: str, **arguments: Any) -> Any:
        if service not in self._clients:
            # Only a head on AWS is sure to have these.
            import boto3
            from botocore.config import Config

            region = _PRICE_LIST_REGION if service == "pricing" else self._cluster.region
            session: Any = boto3.Session(region_name=region)
            config = Config(connect_timeout=4, read_timeout=15, retries={"mode": "standard", "total_max_attempts": 2})
            self._clients[service] = session.client(service, config=config)
        return self._clients[service].get_paginator(operation).paginate(**arguments)


def _explain(what: str, error: Exception) -> str:
    code = (getattr(error, "response", None) or {}).get("Error", {}).get("Code", "")
    if "AccessDenied" in code or code == "UnauthorizedOperation":
        return f"the head may not look up {what} ({code}). `elastic-train init` allows it"
    return f"the head cannot look up {what} ({code or str(error)[:200]})"
