"""Finds the head that `ray up` started, and what is needed to get in. Only reads from AWS."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elastic_agent.aws import api
from elastic_agent.aws.cluster_file import ClusterDown
from elastic_agent.protocol.errors import ElasticError

_TOKEN_FILE = "~/.ray/auth_token"


@dataclass(frozen=True)
class Head:
    instance: str
    ip: str
    user: str
    key: Path
    proxy_command: str | None


def find(file: Path, config: dict[str, Any]) -> Head:
    name, provider, auth = config["cluster_name"], config["provider"], config["auth"]
    wanted = {
        "tag:ray-cluster-name": [name],
        "tag:ray-node-type": ["head"],
        "instance-state-name": ["pending", "running"],
    }
    with api.explained():
        ec2 = api.Aws(provider["region"]).client("ec2")
        pages = ec2.get_paginator("describe_instances").paginate(
            Filters=[{"Name": key, "Values": values} for key, values in wanted.items()]
        )
        heads = list(pages.search("Reservations[].Instances[]"))
    ray_up = shlex.join(["ray", "up", str(file)])
    if not heads:
        raise ClusterDown(
            f"The cluster {name} is not running in {provider['region']}. Start it with `{ray_up}`, "
            "or give --local to use this machine."
        )
    head = max(heads, key=lambda instance: instance["LaunchTime"])
    status = next((tag["Value"] for tag in head["Tags"] if tag["Key"] == "ray-node-status"), "unknown")
    if status != "up-to-date":
        raise ElasticError(f"The head of {name} is not ready ({status}). Let `{ray_up}` finish, or run it again.")
    internal = provider.get("use_internal_ips") and not provider.get("use_external_head_ip")
    if not (ip := head.get("PrivateIpAddress" if internal else "PublicIpAddress")):
        raise ElasticError(f"The head of {name} has no public address. Set provider.use_internal_ips in {file}.")
    # Ray names the file after the key pair that it made.
    key = Path(os.path.expanduser(auth.get("ssh_private_key") or f"~/.ssh/{head.get('KeyName')}.pem"))
    if not key.is_file():
        raise ElasticError(f"The head's SSH key {key} is missing. Copy it from the machine that ran `ray up`.")
    return Head(head["InstanceId"], ip, auth["ssh_user"], key, auth.get("ssh_proxy_command"))


def token(config: dict[str, Any], env: Mapping[str, str]) -> str:
    """Reads the cluster's token from where `ray up` took it, trying the same places in the same order."""
    if config.get("auth_mode") == "disabled":
        return ""
    mounts = config.get("file_mounts")
    mounted = mounts.get(_TOKEN_FILE) if isinstance(mounts, dict) else None
    if not mounted and (given := env.get("RAY_AUTH_TOKEN", "").strip()):
        return given
    file = Path(os.path.expanduser(str(mounted or env.get("RAY_AUTH_TOKEN_PATH") or _TOKEN_FILE)))
    if not file.is_file() or not (stored := file.read_text(errors="replace").strip()):
        raise ElasticError(f"The cluster's token is not in {file}. Copy that file from the machine that ran `ray up`.")
    return stored
