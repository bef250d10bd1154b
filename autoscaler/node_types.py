"""The kinds of node that Ray's autoscaler can launch for this cluster."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

TYPE_LABEL = "elastic-train/node-type"
MARKET_LABEL = "elastic-train/market"
CONFIG_VARIABLE = "ELASTIC_TRAIN_CLUSTER_CONFIG"
MAX_NODES_VARIABLE = "ELASTIC_TRAIN_MAX_NODES"


@dataclass(frozen=True)
class NodeType:
    name: str
    cpus: float
    gpus: float
    max_nodes: int
    on_demand: bool = False
    label: str | None = None


@dataclass(frozen=True)
class AwsCluster:
    name: str
    region: str
    idle_timeout: float


@dataclass(frozen=True)
class NodeTypes:
    """The types in order of preference. Ray allows `max_nodes`. Those beyond `working_nodes` are for replacements."""

    types: tuple[NodeType, ...] = ()
    max_nodes: int = 0
    working_nodes: int = 0
    other_machines: bool = False
    aws: AwsCluster | None = None


def read_node_types() -> NodeTypes:
    """Reads the file that `ray up` left on the head. A cluster that was started by hand has no node types."""
    file = Path(os.environ.get(CONFIG_VARIABLE, "~/ray_bootstrap_config.yaml")).expanduser()
    config = yaml.safe_load(file.read_bytes()) if file.is_file() else None
    if not config or "available_node_types" not in config:
        return NodeTypes()
    max_nodes, provider = config.get("max_workers", 0), config["provider"]["type"]
    types = tuple(
        NodeType(
            name=name,
            cpus=node.get("resources", {}).get("CPU", 0),
            gpus=node.get("resources", {}).get("GPU", 0),
            max_nodes=node.get("max_workers", max_nodes),
            on_demand=_on_demand(node, provider),
            label=node.get("labels", {}).get(TYPE_LABEL),
        )
        for name, node in config["available_node_types"].items()
        if name != config["head_node_type"]
    )
    working = min(int(os.environ.get(MAX_NODES_VARIABLE, max_nodes)), max_nodes)
    return NodeTypes(types, max_nodes, working, other_machines=provider != "external", aws=_aws_cluster(config))


def _aws_cluster(config: dict[str, Any]) -> AwsCluster | None:
    region = config["provider"].get("region", "")
    if config["provider"]["type"] != "aws" or region.startswith("cn-"):  # Prices there are not in dollars.
        return None
    return AwsCluster(config.get("cluster_name", "default"), region, 60 * config.get("idle_timeout_minutes", 5))


def _on_demand(node: dict[str, Any], provider: str) -> bool:
    if node.get("min_workers"):
        return False  # The user pays for these anyway.
    if market := node.get("labels", {}).get(MARKET_LABEL):
        return bool(market == "on-demand")
    return provider == "aws" and "InstanceMarketOptions" not in node.get("node_config", {})
