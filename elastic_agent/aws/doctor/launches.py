"""Checks what a launch needs: a subnet, the image, and EC2's own answer to a dry run."""

from __future__ import annotations

import functools
from datetime import UTC, datetime, timedelta
from typing import Any

from botocore.exceptions import ClientError, ParamValidationError

from elastic_agent import retries
from elastic_agent.aws import api, offers
from elastic_agent.aws.api import Aws
from elastic_agent.aws.doctor.finding import Verdicts
from elastic_agent.aws.layout import ClusterLayout, NodeLayout

_NEW_PROFILE = timedelta(minutes=2)
_ATTEMPTS = 8  # The pauses between them add up to 26 s.
_PASSING_TROUBLES = {"InternalError", "InsufficientInstanceCapacity", "RequestLimitExceeded", "Unavailable"}
_QUOTA = "Ask for a larger quota in Service Quotas."
_REMEDIES = {
    "Blocked": "Ask AWS Support to unblock the account.",
    "MaxSpotInstanceCountExceeded": _QUOTA,
    "OptInRequired": "Accept the image's terms in AWS Marketplace, or finish the account's sign-up.",
    "PendingVerification": "Wait for AWS's mail that it has verified the account for this region.",
    "UnauthorizedOperation": "`ray up` needs credentials with ec2:RunInstances, ec2:CreateTags and iam:PassRole.",
    "VcpuLimitExceeded": _QUOTA,
}


class _ProfileIsNew(Exception):
    pass


def network(aws: Aws, cluster: ClusterLayout) -> Verdicts:
    ec2, subnets = aws.client("ec2"), _subnets(aws, cluster)
    if (groups := _groups(cluster)) and not subnets:
        problem = f"The security groups {', '.join(groups)} are not in one VPC of {aws.region} that has subnets."
        yield "failed", f"{problem} Correct the file's SecurityGroupIds."
        return
    usable = {node.name: _usable(subnets, cluster, node) for node in cluster.nodes}
    default = [vpc["VpcId"] for vpc in ec2.describe_vpcs()["Vpcs"] if vpc.get("IsDefault")]
    create = f"aws ec2 create-default-vpc --region {aws.region}"
    if stranded := [name for name, found in usable.items() if not found]:
        kind = "subnet" if cluster.internal_ips else "subnet that gives public addresses"
        problem = f"The file's zones have no {kind} for {'any node' if len(stranded) == len(usable) else stranded[0]}."
        if groups:
            yield "failed", f"{problem} Ray looks only in {subnets[0]['VpcId']}, the VPC of the file's security groups."
        elif default:
            yield "failed", f"{problem} Check any SubnetIds in the file, or run `aws ec2 create-default-subnet`."
        else:
            yield "failed", f"{problem} {aws.region} has no default VPC. Make it with:\n{create}"
        return
    vpcs = sorted({found[0]["VpcId"] for found in usable.values()})
    chosen = any({"SubnetIds", "SecurityGroupIds", "NetworkInterfaces"} & node.launch.keys() for node in cluster.nodes)
    if chosen:
        yield "ok", "the cluster file chooses the VPC"
    elif vpcs == default:
        yield "ok", f"the default VPC, {default[0]}"
    else:
        yield (
            "warning",
            f"Ray may use {vpcs[0]}, which is not the default VPC. Give each node type SubnetIds to choose.",
        )


def image(aws: Aws, cluster: ClusterLayout, name: str) -> Verdicts:
    if name.startswith("resolve:ssm:"):
        yield "unchecked", f"EC2 resolves {name} at each launch."
        return
    if not name.startswith("ami-"):
        yield "failed", f"A node type names no AMI, and Ray's default is too old for torch. {offers.IMAGE_REMEDY}"
        return
    try:
        found = offers.image(aws, name)
    except offers.UnusableImage as error:
        yield "failed", str(error)
        return
    if found.windows:
        yield "failed", f"{name} is a Windows image. {offers.IMAGE_REMEDY}"
        return
    for node in cluster.nodes:
        if node.image != name or not node.disks:
            continue
        if found.root_device not in node.disks:
            yield "warning", f"The disk of {node.name} would go unused. Set its DeviceName to {found.root_device}."
            return
        if (node.disks[found.root_device] or found.gib) < found.gib:
            yield "failed", f"{name} takes {found.gib} GiB. Raise the VolumeSize of {node.name} above that."
            return
    yield "ok", f"{name} {found.title}".strip()


class DryRuns:
    """EC2 checks a dry run's permissions and arguments. It does not say whether there is capacity."""

    def __init__(self, aws: Aws, cluster: ClusterLayout) -> None:
        self._aws, self._cluster = aws, cluster
        self._attempts = _ATTEMPTS

    def check(self, node: NodeLayout) -> Verdicts:
        if not (usable := _usable(self._subnets, self._cluster, node)):
            yield "unchecked", "It has no subnet to launch in."
            return
        zones = self._zones.get(node.instance_type, set())
        if not (offering := [subnet for subnet in usable if subnet["AvailabilityZone"] in zones]):
            yield "failed", f"No zone with a subnet offers {node.instance_type}. Choose another type or other zones."
            return
        try:
            retries.retry(lambda: self._launch(node, offering[0]["SubnetId"]), _ProfileIsNew, attempts=self._attempts)
        except _ProfileIsNew:
            self._attempts = 1  # The other types do not wait as long again.
            yield "unchecked", f"EC2 does not know the new profile {node.profile} yet. Run `elastic-train doctor` soon."
        except ParamValidationError as error:
            yield "failed", f"Correct its node_config. {error}"
        except ClientError as error:
            if api.code(error) in _PASSING_TROUBLES:
                raise
            if api.denied(error) and not node.head:
                yield "unchecked", "These credentials may not launch it. The head does that, with its own role."
            else:
                remedy = _REMEDIES.get(api.code(error), "Run `elastic-train init`, or correct its node_config.")
                yield "failed", f"EC2 refused a dry run: {api.cause(error)}. {remedy}"
        else:
            yield "ok", "EC2 accepts a dry run"

    @functools.cached_property
    def _subnets(self) -> list[dict[str, Any]]:
        return _subnets(self._aws, self._cluster)

    @functools.cached_property
    def _zones(self) -> dict[str, set[str]]:
        return offers.zones(self._aws, sorted({node.instance_type for node in self._cluster.nodes}))

    def _launch(self, node: NodeLayout, subnet: str) -> None:
        request = {key: value for key, value in node.launch.items() if key != "SubnetIds"}
        if "NetworkInterfaces" not in request:
            request["SubnetId"] = subnet
        # Ray adds this tag, and a policy may depend on it.
        tags = {"instance": [{"Key": "ray-cluster-name", "Value": self._cluster.name}]}
        for given in request.get("TagSpecifications", []):
            tags.setdefault(given.get("ResourceType"), []).extend(given.get("Tags", []))
        request["TagSpecifications"] = [{"ResourceType": kind, "Tags": each} for kind, each in tags.items()]
        try:
            self._aws.client("ec2").run_instances(**request | {"MinCount": 1, "MaxCount": 1, "DryRun": True})
        except ClientError as error:
            if api.code(error) == "DryRunOperation":
                return
            if "iaminstanceprofile" in api.cause(error).lower().replace(" ", "") and self._is_new(node.profile):
                raise _ProfileIsNew from error
            raise

    def _is_new(self, profile: str) -> bool:
        """EC2 learns of an instance profile some seconds after IAM has made it."""
        try:
            found = self._aws.client("iam").get_instance_profile(InstanceProfileName=profile)
        except ClientError:
            return False
        return bool(datetime.now(UTC) - found["InstanceProfile"]["CreateDate"] < _NEW_PROFILE)


def _groups(cluster: ClusterLayout) -> list[str]:
    groups: set[str] = set()
    for node in cluster.nodes:
        groups.update(node.launch.get("SecurityGroupIds", []))
        groups.update(*(interface.get("Groups", []) for interface in node.launch.get("NetworkInterfaces", [])))
    return sorted(groups)


def _subnets(aws: Aws, cluster: ClusterLayout) -> list[dict[str, Any]]:
    """If any node type names security groups, Ray keeps every node type to their VPC, and refuses two VPCs."""
    ec2 = aws.client("ec2")
    subnets = list(ec2.get_paginator("describe_subnets").paginate().search("Subnets"))
    if not (groups := _groups(cluster)):
        return subnets
    found = ec2.describe_security_groups(Filters=[{"Name": "group-id", "Values": groups}])["SecurityGroups"]
    vpcs = {group.get("VpcId") for group in found}
    return [subnet for subnet in subnets if {subnet["VpcId"]} == vpcs]


def _named(node: NodeLayout) -> list[str]:
    interfaces = [interface.get("SubnetId") for interface in node.launch.get("NetworkInterfaces", [])]
    return list(node.launch.get("SubnetIds") or interfaces)


def _chosen_vpc(subnets: list[dict[str, Any]], cluster: ClusterLayout) -> str | None:
    """Ray keeps the node types that name no subnets to the VPC of the last one that does."""
    found = [usable for node in cluster.nodes if _named(node) and (usable := _usable(subnets, cluster, node))]
    return str(found[-1][0]["VpcId"]) if found else None


def _usable(subnets: list[dict[str, Any]], cluster: ClusterLayout, node: NodeLayout) -> list[dict[str, Any]]:
    """The subnets that Ray would consider for the node, in its order."""
    named = _named(node)
    vpc = None if named else _chosen_vpc(subnets, cluster)
    found = [
        subnet
        for subnet in sorted(subnets, key=lambda subnet: subnet["AvailabilityZone"], reverse=True)
        if subnet["State"] == "available"
        and (cluster.internal_ips or subnet.get("MapPublicIpOnLaunch"))
        and (not named or subnet["SubnetId"] in named)
        and vpc in (None, subnet["VpcId"])
    ]
    if not cluster.zones:
        return found
    return [subnet for zone in cluster.zones for subnet in found if subnet["AvailabilityZone"] == zone]
