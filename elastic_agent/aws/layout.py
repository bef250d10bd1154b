"""What a cluster file says about its nodes and its storage, whether `init` wrote it or the user has edited it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoscaler.node_types import MAX_NODES_VARIABLE
from elastic_agent.aws import cluster_file
from elastic_agent.aws.template import AUTOSTOP_MODULE
from elastic_agent.protocol.errors import ElasticError

_AUTOSTOP = re.compile(rf"""-m\s+{re.escape(AUTOSTOP_MODULE)}\s+["']?([^\s;&|"')]+)""")


@dataclass(frozen=True)
class NodeLayout:
    name: str
    instance_type: str
    head: bool
    cpus: float
    gpus: float
    max_nodes: int
    profile: str
    disks: dict[str, int | None]  # Each size in GiB, by device name.
    launch: dict[str, Any]  # Ray passes these to EC2's RunInstances.

    @property
    def spot(self) -> bool:
        return "InstanceMarketOptions" in self.launch

    @property
    def image(self) -> str:
        return str(self.launch.get("ImageId", ""))


@dataclass(frozen=True)
class ClusterLayout:
    name: str
    region: str
    zones: tuple[str, ...]  # With none, Ray uses every zone.
    internal_ips: bool
    nodes: tuple[NodeLayout, ...]
    max_nodes: int
    bucket: str | None
    prefix: str  # It ends with a slash, unless jobs lie at the top of the bucket or their place is not known.
    autostop: str | None

    @property
    def workers(self) -> list[NodeLayout]:
        return [node for node in self.nodes if not node.head]


def read(file: Path) -> ClusterLayout:
    config = cluster_file.load(file)
    try:
        return _layout(config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"lacks {error}" if isinstance(error, KeyError) else "has a node type or a limit of the wrong form"
        raise ElasticError(
            f"The cluster file {file} {problem}. Compare it with what `elastic-train init --output FILE` writes."
        ) from None


def _layout(config: dict[str, Any]) -> ClusterLayout:
    provider, most = config["provider"], int(config.get("max_workers", 2))  # The default is Ray's.
    start = _start(config)
    bucket, prefix = _storage(start)
    working = re.search(rf"""{MAX_NODES_VARIABLE}=["']?(\d+)""", start)
    nodes = tuple(
        NodeLayout(
            name=str(name),
            instance_type=str(node["node_config"]["InstanceType"]),
            head=name == config["head_node_type"],
            cpus=float(node.get("resources", {}).get("CPU", 0)),
            gpus=float(node.get("resources", {}).get("GPU", 0)),
            max_nodes=int(node.get("max_workers", most)),
            profile=_profile(node["node_config"].get("IamInstanceProfile") or {}),
            disks={disk["DeviceName"]: _gib(disk) for disk in node["node_config"].get("BlockDeviceMappings", [])},
            launch=node["node_config"],
        )
        for name, node in config["available_node_types"].items()
    )
    return ClusterLayout(
        name=config["cluster_name"],
        region=provider["region"],
        zones=tuple(re.findall(r"[^,\s]+", provider.get("availability_zone") or "")),
        internal_ips=bool(provider.get("use_internal_ips")),
        nodes=nodes,
        max_nodes=min(int(working[1]), most) if working else most,
        bucket=bucket,
        prefix=prefix,
        autostop=autostop(config),
    )


def storage(config: dict[str, Any]) -> str | None:
    """Where the head stores jobs by default, if that is on S3."""
    bucket, prefix = _storage(_start(config))
    return bucket and f"s3://{bucket}/{prefix}".rstrip("/")


def autostop(config: dict[str, Any]) -> str | None:
    return found[1] if (found := _AUTOSTOP.search(_start(config))) else None


def _start(config: dict[str, Any]) -> str:
    return " ".join(map(str, config.get("head_start_ray_commands") or []))


def _storage(start: str) -> tuple[str | None, str]:
    """The bucket and the prefix. A part that the head's shell would expand cannot be known here, and is left out."""
    word = re.search(r"""ELASTIC_TRAIN_STORAGE=((?:"[^"]*"|'[^']*'|[^\s;&|"'])+)""", start)
    if not word or not (url := re.fullmatch(r"s3://([\w.-]+)(?:/(.*))?", re.sub("[\"']", "", word[1]))):
        return None, ""
    folder = (url[2] or "").strip("/")
    return url[1], f"{folder}/" if folder and not re.search(r"[$`\\]", folder) else ""


def _profile(given: dict[str, Any]) -> str:
    return str(given.get("Name") or given.get("Arn", "")).rpartition("/")[2]


def _gib(disk: dict[str, Any]) -> int | None:
    return int(size) if (size := disk.get("Ebs", {}).get("VolumeSize")) else None
