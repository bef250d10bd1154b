"""Settles what `init` sets up: the options that were given, else what the cluster file has, else the defaults."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from botocore.exceptions import ClientError

from elastic_agent.aws import api, offers, template
from elastic_agent.aws.layout import ClusterLayout
from elastic_agent.aws.policies import Account

LATEST = "latest"


@dataclass(frozen=True)
class Choices:
    """None stands for a choice that has not been made."""

    region: str | None = None
    types: tuple[str, ...] | None = None
    bucket: str | None = None
    max_nodes: int | None = None
    image: str | None = None
    autostop: str | None = None


def made_in(cluster: ClusterLayout) -> Choices:
    types = tuple(dict.fromkeys(node.instance_type for node in cluster.workers))
    image = next((node.image for node in cluster.workers), None)
    return Choices(cluster.region, types, cluster.bucket, cluster.max_nodes, image, cluster.autostop or template.NEVER)


def default_bucket(account: Account, region: str) -> str:
    return f"elastic-train-{account.id}-{region}"


def bucket(given: Choices, earlier: Choices, account: Account, region: str) -> str:
    # A bucket that `init` named does not follow the cluster to another account or region.
    named_by_init = re.fullmatch(rf"elastic-train-\d{{12}}-{re.escape(earlier.region or '')}", earlier.bucket or "")
    return given.bucket or (None if named_by_init else earlier.bucket) or default_bucket(account, region)


def settings(aws: api.Aws, given: Choices, earlier: Choices, bucket: str) -> template.ClusterSettings:
    defaults = tuple(gpu.name for gpu in template.DEFAULT_TYPES)
    # The default types are taken only where they are offered, while a chosen one must be.
    types, zones = offers.gpu_types(aws, given.types or (None if earlier.types == defaults else earlier.types))
    # AWS publishes new images often, and another image would make `ray up` replace a running head.
    name = given.image or (earlier.image if earlier.region == aws.region else None) or LATEST
    image = _image(aws, offers.current_image(aws) if name == LATEST else name)
    return template.ClusterSettings(
        region=aws.region,
        zones=",".join(zones),
        bucket=bucket,
        image=image.id,
        ray=version("ray"),
        torch=version("torch").partition("+")[0],  # The nodes need the CUDA build, whichever is here.
        types=types,
        max_nodes=given.max_nodes or earlier.max_nodes or template.DEFAULT_MAX_NODES,
        packages=str(Path(__file__).resolve().parents[2]),
        root_device=image.root_device,
        image_gib=image.gib,
        autostop=given.autostop or earlier.autostop or template.NEVER,
    )


def _image(aws: api.Aws, name: str) -> offers.Image:
    try:
        return offers.image(aws, name)
    except ClientError as error:
        if not api.denied(error):
            raise
        return offers.Image(name)  # The checks that follow report it as unchecked.
