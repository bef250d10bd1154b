"""Looks up what a region offers: GPU instance types, their zones, an image, and the account's spot quota."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from botocore.exceptions import BotoCoreError, ClientError

from elastic_agent.aws.api import Aws, unless
from elastic_agent.aws.template import DEFAULT_TYPES, GpuType
from elastic_agent.protocol.errors import ElasticError

IMAGE_PARAMETER = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
# Quota codes by the start of an instance type's name. The first match counts.
_SPOT_QUOTAS = {"g": "L-3819A6DF", "p5": "L-C4BD4855", "p": "L-7212CCBC"}


def gpu_types(aws: Aws, chosen: Sequence[str] | None) -> tuple[tuple[GpuType, ...], list[str]]:
    """The types, and the zones that have any of them. A default type that the region lacks is left out."""
    ec2, names = aws.client("ec2"), list(chosen or (gpu.name for gpu in DEFAULT_TYPES))
    pages = ec2.get_paginator("describe_instance_type_offerings").paginate(
        LocationType="availability-zone", Filters=[{"Name": "instance-type", "Values": names}]
    )
    offers = list(pages.search("InstanceTypeOfferings"))
    offered = [name for name in names if any(offer["InstanceType"] == name for offer in offers)]
    if not offered or (chosen and offered != names):
        missing = ", ".join(name for name in names if name not in offered)
        raise ElasticError(f"{aws.region} does not offer {missing}. Give other --gpu-types, or another --region.")
    found = {}
    for info in ec2.describe_instance_types(InstanceTypes=offered)["InstanceTypes"]:
        name, cards = info["InstanceType"], info.get("GpuInfo", {}).get("Gpus", [])
        gpus = sum(card.get("Count", 0) for card in cards if card["Manufacturer"] == "NVIDIA")
        if not gpus or "x86_64" not in info["ProcessorInfo"]["SupportedArchitectures"]:
            raise ElasticError(f"{name} is not an x86 type with a whole NVIDIA GPU. Give --gpu-types like g5.xlarge.")
        found[name] = GpuType(name, info["VCpuInfo"]["DefaultVCpus"], gpus)
    return tuple(found[name] for name in offered), sorted({offer["Location"] for offer in offers})


def current_image(aws: Aws) -> str:
    if not (found := unless("ParameterNotFound", aws.client("ssm").get_parameter, Name=IMAGE_PARAMETER)):
        raise ElasticError(
            f"AWS lists no Deep Learning Base image in {aws.region}. "
            "Give --image, an Ubuntu 24.04 AMI that has NVIDIA's driver."
        )
    return str(found["Parameter"]["Value"])


def quota_warnings(aws: Aws, types: Sequence[GpuType], max_nodes: int) -> Iterator[str]:
    families: dict[str, list[GpuType]] = {}
    for gpu in types:
        if quota := next((quota for start, quota in _SPOT_QUOTAS.items() if gpu.name.startswith(start)), None):
            families.setdefault(quota, []).append(gpu)
    for quota, members in families.items():
        subject = f"spot quota for {', '.join(gpu.name for gpu in members)} in {aws.region}"
        wanted = max_nodes * max(gpu.cpus for gpu in members)
        try:
            vcpus = aws.client("service-quotas").get_service_quota(ServiceCode="ec2", QuotaCode=quota)["Quota"]["Value"]
        except (BotoCoreError, ClientError):  # It is only advice, so the set-up goes on without it.
            yield f"The {subject} could not be read. In a new account it may be 0: see {quota} in Service Quotas."
            continue
        if vcpus < wanted:
            effect = f"too few for {max_nodes} nodes" if vcpus else "so none of these can launch"
            yield (
                f"The {subject} is {vcpus:g} vCPUs, {effect}. Ask for more, with room for replacements:\n"
                f"  aws service-quotas request-service-quota-increase --region {aws.region} --service-code ec2 "
                f"--quota-code {quota} --desired-value {2 * wanted}"
            )
