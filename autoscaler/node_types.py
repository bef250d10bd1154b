"""The kinds of node that Ray's autoscaler can launch for this cluster."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

TYPE_LABEL = "elastic-train/node-type"
MARKET_LABEL = "elastic-train/market"
# aws/prepare.py gives each type of cluster.yaml a copy for each zone, with these labels.
ZONE_LABEL, LISTED_LABEL = "elastic-train/zone", "elastic-train/listed-as"
# Ray's monitor loads our provider by this name.
AWS_PROVIDER = "elastic_agent.aws.head_provider.Ec2Provider"
CONFIG_VARIABLE = "ELASTIC_TRAIN_CLUSTER_CONFIG"
MAX_NODES_VARIABLE = "ELASTIC_TRAIN_MAX_NODES"


@dataclass(frozen=True)
class NodeType:
    """One of Ray's node types. If it has a zone, it is one pool of the type that cluster.yaml lists."""

    name: str
    cpus: float
    gpus: float
    max_nodes: int
    on_demand: bool = False
    label: str | None = None
    zone: str | None = None
    listed_as: str | None = None
    instance_type: str | None = None
    gpu_model: str | None = None

    @property
    def title(self) -> str:
        """The name that the user knows."""
        return self.listed_as or self.name

    @property
    def gpu_names(self) -> frozenset[str]:
        return gpu_names(self.gpu_model, self.instance_type, self.title)


def gpu_names(model: str | None, instance_type: str | None = None, title: str | None = None) -> frozenset[str]:
    """What --gpu may call a node: A10G, g5.xlarge, g5, or its type's name."""
    family = instance_type and instance_type.partition(".")[0]
    return frozenset(name.lower() for name in (model, instance_type, family, title) if name)


def gpu_model(resources: Iterable[str]) -> str | None:
    """Ray names a node's model of GPU in one of its resources."""
    return next((name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")), None)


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
    reports_boots: bool = False  # The provider says which nodes failed in their set-up.


def config_file() -> Path:
    """The file that `ray up` left on the head."""
    return Path(os.environ.get(CONFIG_VARIABLE, "~/ray_bootstrap_config.yaml")).expanduser()


def read_node_types() -> NodeTypes:
    """A cluster that was started by hand has no node types."""
    file = config_file()
    config = yaml.safe_load(file.read_bytes()) if file.is_file() else None
    if not config or "available_node_types" not in config:
        return NodeTypes()
    max_nodes, ours = config.get("max_workers", 0), config["provider"].get("module") == AWS_PROVIDER
    provider = "aws" if ours else config["provider"]["type"]
    types = tuple(
        NodeType(
            name=name,
            cpus=node.get("resources", {}).get("CPU", 0),
            gpus=node.get("resources", {}).get("GPU", 0),
            max_nodes=node.get("max_workers", max_nodes),
            on_demand=_on_demand(node, provider),
            label=node.get("labels", {}).get(TYPE_LABEL),
            zone=node.get("labels", {}).get(ZONE_LABEL),
            listed_as=node.get("labels", {}).get(LISTED_LABEL),
            instance_type=node.get("node_config", {}).get("InstanceType"),
            gpu_model=gpu_model(node.get("resources", {})),
        )
        for name, node in config["available_node_types"].items()
        if name != config["head_node_type"]
    )
    working = min(int(os.environ.get(MAX_NODES_VARIABLE, max_nodes)), max_nodes)
    return NodeTypes(types, max_nodes, working, provider != "external", _aws_cluster(config, provider), ours)


def _aws_cluster(config: dict[str, Any], provider: str) -> AwsCluster | None:
    region = config["provider"].get("region", "")
    if provider != "aws" or region.startswith("cn-"):  # Prices there are not in dollars.
        return None
    return AwsCluster(config.get("cluster_name", "default"), region, 60 * config.get("idle_timeout_minutes", 5))


def _on_demand(node: dict[str, Any], provider: str) -> bool:
    if node.get("min_workers"):
        return False  # The user pays for these anyway.
    if market := node.get("labels", {}).get(MARKET_LABEL):
        return bool(market == "on-demand")
    return provider == "aws" and "InstanceMarketOptions" not in node.get("node_config", {})
