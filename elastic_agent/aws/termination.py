"""Terminates a cluster's instances from its own head."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from elastic_agent.aws import api, cluster_file
from elastic_agent.driver import tenancy
from elastic_agent.protocol.errors import ElasticError

_SWEEPS, _SWEEP_EVERY = 15, 2.0


class OwnCluster:
    """The cluster whose head this machine is. On any other machine, making it fails."""

    def __init__(self) -> None:
        config = cluster_file.parse(tenancy.cluster_config())
        provider, self._name = config.get("provider", {}), config.get("cluster_name", "default")
        if provider.get("type") not in ("aws", "external") or not provider.get("region"):
            raise ElasticError("It is not on AWS. End it with `ray down`.")
        self._ec2 = api.Aws(provider["region"], **provider.get("aws_credentials", {})).client("ec2")
        here = tenancy.own_addresses()
        self._head = [each["InstanceId"] for each in self._instances("head") if each.get("PrivateIpAddress") in here]
        if not self._head:
            raise ElasticError(f"This machine is not the head of {self._name} in EC2. Run `ray up` again.")

    def check(self) -> None:
        try:
            api.unless("DryRunOperation", self._ec2.terminate_instances, InstanceIds=self._head, DryRun=True)
        except ClientError as error:
            remedy = "Allow its role ec2:TerminateInstances, as `elastic-train init` does."
            raise ElasticError(f"The head may not terminate itself: {api.cause(error)}. {remedy}") from error

    def end(self, still_idle: Callable[[], bool]) -> bool:
        """Returns whether it did. The head goes last, since nothing else could try again for a worker."""
        self._terminate_workers()
        if not still_idle():
            return False
        self._terminate_workers()
        self._ec2.terminate_instances(InstanceIds=self._head)
        # The autoscaler may launch nodes until the shutdown ends it, and EC2 lists new ones late. So this outlives it.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for _ in range(_SWEEPS):
            with contextlib.suppress(BotoCoreError, ClientError):
                self._terminate_workers()
            time.sleep(_SWEEP_EVERY)
        return True

    def _terminate_workers(self) -> None:
        if workers := [each["InstanceId"] for each in self._instances("worker")]:
            self._ec2.terminate_instances(InstanceIds=workers)

    def _instances(self, kind: str) -> list[dict[str, Any]]:
        wanted = {
            "tag:ray-cluster-name": [self._name],
            "tag:ray-node-type": [kind],
            "instance-state-name": ["pending", "running", "stopping", "stopped"],
        }
        pages = self._ec2.get_paginator("describe_instances").paginate(
            Filters=[{"Name": key, "Values": values} for key, values in wanted.items()]
        )
        return list(pages.search("Reservations[].Instances[]"))
