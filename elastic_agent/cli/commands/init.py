"""`elastic-train init`: the one-time set-up of an AWS account. boto3 is imported after the options are checked."""

import os
import re
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from elastic_agent.aws import cluster_file, template
from elastic_agent.cli.render.display import complain, say
from elastic_agent.protocol.errors import ElasticError

_TYPES = ",".join(gpu.name for gpu in template.DEFAULT_TYPES)


def init(
    region: Annotated[str | None, typer.Option(help="Such as us-east-1. [default: the AWS profile's]")] = None,
    gpu_types: Annotated[str | None, typer.Option(metavar="TYPE,...", help=f"Best first. [default: {_TYPES}]")] = None,
    bucket: Annotated[str | None, typer.Option(help="[default: elastic-train-ACCOUNT-REGION]")] = None,
    max_nodes: Annotated[int, typer.Option(min=1, max=1000, help="GPU nodes in use.")] = template.DEFAULT_MAX_NODES,
    image: Annotated[str | None, typer.Option(metavar="AMI", help="[default: AWS's Deep Learning Base]")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The cluster file to write.")] = cluster_file.DEFAULT,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Set up an AWS account, and write the cluster file for `ray up`."""
    region = _checked("--region", region, r"[a-z]{2,4}(-[a-z]+)+-\d+", "us-east-1")
    image = _checked("--image", image, r"ami-[0-9a-f]+", "ami-0123456789abcdef0")
    bucket = _checked("--bucket", bucket, r"(?:s3://)?[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]/?", "my-checkpoints")
    gpu_types = _checked("--gpu-types", gpu_types, r"([a-z0-9-]+\.[a-z0-9-]+(\s*,\s*|$))+", _TYPES)
    names = list(dict.fromkeys(re.findall(r"[^,\s]+", gpu_types))) if gpu_types else None
    old = cluster_file.read(output) if output.exists() else ""
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ElasticError(f"Cannot write {output}. Give an --output in a folder that exists and is yours.")
    edited = bool(old.strip()) and not template.unedited(old)

    from elastic_agent.aws import api, changes, offers

    with api.explained():
        aws = api.Aws(region)
        account = changes.whose(aws)
        types, zones = offers.gpu_types(aws, names)
        settings = template.ClusterSettings(
            region=aws.region,
            zones=",".join(zones),
            bucket=bucket.removeprefix("s3://").rstrip("/") if bucket else f"elastic-train-{account.id}-{aws.region}",
            image=image or _image_in(old, aws.region) or offers.current_image(aws),
            ray=version("ray"),
            torch=version("torch").partition("+")[0],  # The nodes need the CUDA build, whichever is here.
            types=types,
            max_nodes=max_nodes,
            packages=str(Path(__file__).resolve().parents[3]),
        )
        plan = changes.needed(aws, account, settings.bucket)
        if not edited and (text := template.render(settings)) != old:
            fleet = f"up to {max_nodes} nodes of {', '.join(gpu.name for gpu in types)}, image {settings.image}"
            summary = f"{'Replace' if old else 'Write'} {output}: {fleet}"
            plan.append(changes.Change(summary, lambda: output.write_text(text, "utf-8")))
        if edited:
            complain(f"Warning: {output} has been edited, so it is left as it is. Give --output for a new file.")
        if plan:
            heading = f"In AWS account {account.id}, region {aws.region}, this will:"
            say("\n  ".join([heading, *(change.summary for change in plan)]))
            if not yes:
                _ask()
        for change in plan:
            change.apply()
        for warning in offers.quota_warnings(aws, types, max_nodes):
            complain(f"Warning: {warning}")
    say(f"{'Done' if plan else 'Nothing to change'}. Start the cluster with: ray up {shlex.quote(str(output))}")


def _checked(option: str, text: str | None, pattern: str, example: str) -> str | None:
    if text is not None and not re.fullmatch(pattern, text.strip()):
        raise ElasticError(f"{option} takes a value such as {example}, not {text!r}.")
    return text and text.strip()


def _image_in(old: str, region: str) -> str | None:
    """AWS publishes new images often, and another image would make `ray up` replace a running head."""
    found = re.search(r"ImageId: (ami-[0-9a-f]+)$", old, re.MULTILINE)
    return found[1] if found and f"region: {region}\n" in old else None


def _ask() -> None:
    try:
        agreed = typer.confirm("Go ahead?")
    except typer.Abort:  # Typer also raises this when there is no terminal.
        agreed = False
    if not agreed:
        raise ElasticError("Nothing was changed. Answer y, or give --yes, to go ahead.")
