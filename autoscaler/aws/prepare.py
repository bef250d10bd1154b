"""Rewrites the head's copy of cluster.yaml before Ray starts, so that the user's own file can stay plain.

Each worker type gets a copy for each zone, since a node type is all that a request to Ray's autoscaler can name. Ray's
provider for AWS gives way to ours.
"""

from __future__ import annotations

import copy
import json
import sys
from collections.abc import Mapping
from typing import Any

import boto3
import yaml
from botocore.exceptions import ClientError

from autoscaler import node_types


def with_pools(config: dict[str, Any], zones: Mapping[str, str]) -> dict[str, Any]:
    """`zones` gives each subnet's. `ray up` has listed every node type's subnets, in the order of the file's zones."""
    head = config["head_node_type"]
    pools = {head: config["available_node_types"][head]}
    for name, listed in config["available_node_types"].items():
        if name == head:
            continue
        subnets, only = listed["node_config"]["SubnetIds"], listed["node_config"].get("Placement", {})
        usable = [zones[each] for each in subnets if only.get("AvailabilityZone", zones[each]) == zones[each]]
        for number, zone in enumerate(dict.fromkeys(usable)):
            pool = pools[f"{name}.{zone}"] = copy.deepcopy(listed)
            pool["node_config"]["SubnetIds"] = [each for each in subnets if zones[each] == zone]
            pool["min_workers"] = 0 if number else listed.get("min_workers", 0)
            pool["labels"] = listed.get("labels", {}) | {
                node_types.TYPE_LABEL: f"pool-{len(pools)}",  # A label's value is at most 63 characters long.
                node_types.ZONE_LABEL: zone,
                node_types.LISTED_LABEL: name,
            }
    provider = config["provider"] | {"type": "external", "module": node_types.AWS_PROVIDER}
    return config | {"provider": provider, "available_node_types": pools}


def _zones(config: dict[str, Any]) -> dict[str, str]:
    subnets = sorted(
        {each for node in config["available_node_types"].values() for each in node["node_config"]["SubnetIds"]}
    )
    provider = config["provider"]
    session: Any = boto3.Session(region_name=provider["region"], **provider.get("aws_credentials", {}))
    try:
        found = session.client("ec2").describe_subnets(SubnetIds=subnets)["Subnets"]
    except ClientError as error:
        # A subnet lies in one zone, so it can stand for it. Only the choice by price is lost.
        print(
            f"Zones will not be chosen by price, until `elastic-train init` lets the head list them: {error}",
            file=sys.stderr,
        )
        return dict(zip(subnets, subnets, strict=True))
    return {subnet["SubnetId"]: subnet["AvailabilityZone"] for subnet in found}


def main() -> None:
    file = node_types.config_file()
    config = yaml.safe_load(file.read_bytes())
    if config["provider"]["type"] == "aws":  # A later `ray up` with no change leaves the rewritten file in place.
        (partial := file.with_suffix(".partial")).touch(0o600)
        partial.write_text(json.dumps(with_pools(config, _zones(config))))
        partial.replace(file)


if __name__ == "__main__":
    main()
