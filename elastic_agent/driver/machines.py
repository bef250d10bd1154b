"""What a node is: from the fleet's list of instances on AWS, or else from its Ray labels."""

from __future__ import annotations

from autoscaler.billing import Instance
from autoscaler.node_types import MARKET_LABEL
from elastic_agent.protocol.history import Machine


def describe(instance: Instance | None, labels: dict[str, str]) -> Machine:
    if instance:
        kind, spot = instance.product.instance_type, instance.product.spot_zone is not None
        return Machine(instance_type=kind, zone=instance.zone, spot=spot, launched=instance.launched)
    market = (labels.get(MARKET_LABEL) or labels.get("ray.io/market-type") or "").lower()
    return Machine(zone=labels.get("ray.io/availability-zone"), spot={"spot": True, "on-demand": False}.get(market))
