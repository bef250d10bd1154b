"""Looks up what a region offers: GPU instance types, their zones, and images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from botocore.exceptions import ClientError

from elastic_agent.aws.api import Aws, code, unless
from elastic_agent.aws.template import DEFAULT_TYPES, ClusterSettings, GpuType
from elastic_agent.protocol.errors import ElasticError

IMAGE_PARAMETER = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
IMAGE_REMEDY = (
    "Give `elastic-train init` an --image with Ubuntu 24.04 and NVIDIA's driver, or `--image latest` for AWS's."
)


class UnusableImage(ElasticError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem} {IMAGE_REMEDY}")


@dataclass(frozen=True)
class Image:
    id: str
    title: str = ""
    root_device: str = ClusterSettings.root_device
    gib: int = 0
    windows: bool = False


def gpu_types(aws: Aws, chosen: Sequence[str] | None) -> tuple[tuple[GpuType, ...], list[str]]:
    """The types, and the zones that have any of them. A default type that the region lacks is left out."""
    ec2, names = aws.client("ec2"), list(chosen or (gpu.name for gpu in DEFAULT_TYPES))
    offers = zones(aws, names)
    offered = [name for name in names if name in offers]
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
    return tuple(found[name] for name in offered), sorted(set().union(*offers.values()))


def current_image(aws: Aws) -> str:
    if not (found := unless("ParameterNotFound", aws.client("ssm").get_parameter, Name=IMAGE_PARAMETER)):
        raise ElasticError(
            f"AWS lists no Deep Learning Base image in {aws.region}. "
            "Give --image, an Ubuntu 24.04 AMI that has NVIDIA's driver."
        )
    return str(found["Parameter"]["Value"])


def image(aws: Aws, name: str) -> Image:
    """Raises UnusableImage if EC2 could not launch the cluster's types from it."""
    try:
        found = aws.client("ec2").describe_images(ImageIds=[name])["Images"]
    except ClientError as error:
        if not code(error).startswith("InvalidAMIID"):
            raise
        found = []
    if not found:
        raise UnusableImage(f"This account sees no image {name} in {aws.region}. An image belongs to one region.")
    facts = found[0]
    if facts["State"] != "available":
        raise UnusableImage(f"The image {name} is {facts['State']}, so nothing can launch from it.")
    if facts["Architecture"] != "x86_64":
        raise UnusableImage(f"The image {name} is for {facts['Architecture']}, and the nodes are x86_64.")
    root = facts.get("RootDeviceName", ClusterSettings.root_device)
    disks = {disk["DeviceName"]: disk.get("Ebs", {}) for disk in facts.get("BlockDeviceMappings", [])}
    size = disks.get(root, {}).get("VolumeSize", 0)
    return Image(name, facts.get("Name", ""), root, size, windows=facts.get("Platform", "").lower() == "windows")


def zones(aws: Aws, names: Sequence[str]) -> dict[str, set[str]]:
    """The zones that offer each type. A type that none offers is left out."""
    paginator = aws.client("ec2").get_paginator("describe_instance_type_offerings")
    pages = paginator.paginate(LocationType="availability-zone", Filters=[{"Name": "instance-type", "Values": names}])
    found: dict[str, set[str]] = {}
    for offer in pages.search("InstanceTypeOfferings"):
        found.setdefault(offer["InstanceType"], set()).add(offer["Location"])
    return found
