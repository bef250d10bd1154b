"""`elastic-train init`: the one-time set-up of an AWS account. boto3 is imported after the options are checked."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastic_agent.aws import cluster_file, template
from elastic_agent.cli.commands import doctor
from elastic_agent.cli.render.display import complain, say
from elastic_agent.client import options
from elastic_agent.protocol.errors import ElasticError

if TYPE_CHECKING:
    from elastic_agent.aws.changes import Change
    from elastic_agent.aws.choices import Choices

_TYPES = ",".join(gpu.name for gpu in template.DEFAULT_TYPES)
_BUCKET = r"(?:s3://|arn:aws[a-z-]*:s3:::)?([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])/?"
_KEY = r"arn:aws[a-z-]*:kms:[a-z0-9-]+:\d{12}:key/[a-z0-9-]{1,36}"
_OPTIONS = {
    "region": "--region",
    "types": "--gpu-types",
    "bucket": "--bucket",
    "max_nodes": "--max-nodes",
    "image": "--image",
}


def init(
    region: Annotated[str | None, typer.Option(help="Such as us-east-1. [default: the AWS profile's]")] = None,
    gpu_types: Annotated[str | None, typer.Option(metavar="TYPE,...", help=f"Best first. [default: {_TYPES}]")] = None,
    bucket: Annotated[str | None, typer.Option(help="[default: elastic-train-ACCOUNT-REGION]")] = None,
    max_nodes: Annotated[
        int | None, typer.Option(min=1, max=1000, help=f"GPU nodes in use. [default: {template.DEFAULT_MAX_NODES}]")
    ] = None,
    image: Annotated[str | None, typer.Option(metavar="AMI|latest", help="[default: AWS's Deep Learning Base]")] = None,
    autostop: Annotated[
        str | None, typer.Option(metavar="TIME|never", help="End a cluster with no job for this long. [default: never]")
    ] = None,
    read_bucket: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Let the nodes read this bucket. May be repeated.")
    ] = None,
    kms_key: Annotated[
        list[str] | None, typer.Option(metavar="ARN", help="Let them read objects under this key. May be repeated.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The cluster file to write.")] = cluster_file.DEFAULT,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Set up an AWS account, and write the cluster file for `ray up`. An existing file's choices are kept."""
    region = _checked("--region", region, r"[a-z]{2,4}(-[a-z]+)+-\d+", "us-east-1")
    image = _checked("--image", image, r"ami-[0-9a-f]+|latest", "ami-0123456789abcdef0")
    bucket = None if bucket is None else _bucket("--bucket", bucket)
    gpu_types = _checked("--gpu-types", gpu_types, r"([a-z0-9-]+\.[a-z0-9-]+(\s*,\s*|$))+", _TYPES)
    names = tuple(dict.fromkeys(re.findall(r"[^,\s]+", gpu_types))) if gpu_types else None
    autostop = None if autostop is None else _autostop(autostop)
    readable = [_bucket("--read-bucket", name) for name in _each(read_bucket)]
    keys = [_key(arn) for arn in _each(kms_key)]
    old = cluster_file.read(output) if output.exists() else ""
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise ElasticError(f"Cannot write {output}. Give an --output in a folder that exists and is yours.")
    edited = bool(old.strip()) and not template.unedited(old)

    from elastic_agent.aws import api, changes, choices, layout

    given = choices.Choices(region, names, bucket, max_nodes, image, autostop)
    earlier, prefix = choices.Choices(), None
    with contextlib.suppress(ElasticError):  # The file may be absent or hold placeholders. The checks say if it is bad.
        earlier, prefix = choices.made_in(cluster := layout.read(output)), cluster.prefix
    with api.explained():
        aws = api.Aws(region or earlier.region)
        account = changes.whose(aws)
        if edited and not (bucket or region) and earlier.bucket:
            bucket = earlier.bucket
        else:
            bucket = choices.bucket(given, earlier, account, aws.region)
        if edited:
            writing = _upgrade(output, old, given, earlier)
        else:
            writing = _write(output, old, choices.settings(aws, given, earlier, bucket))
        prefix = prefix if prefix is not None and bucket == earlier.bucket else template.JOBS_PREFIX
        # A bucket that only the file names may be shared, or another account's, so its settings are left alone.
        ours = given.bucket or bucket == choices.default_bucket(account, aws.region)
        settings = changes.for_bucket(aws, account, bucket, prefix) if ours else ()
        if plan := [*settings, *changes.for_roles(aws, account, bucket, readable, keys), *writing]:
            heading = f"In AWS account {account.id}, region {aws.region}, this will:"
            say("\n  ".join([heading, *(change.summary for change in plan)]))
            if not yes:
                _ask()
        for change in plan:
            change.apply()
    say(f"{'Done' if plan else 'Nothing to change'}. Checking the account:")
    doctor.report(output)


def _write(file: Path, old: str, settings: template.ClusterSettings) -> list["Change"]:
    from elastic_agent.aws.changes import Change

    if (text := template.render(settings)) == old:
        return []
    types = ", ".join(gpu.name + f" ({gpu.gpus} GPUs)" * (gpu.gpus > 1) for gpu in settings.types)
    fleet = f"up to {settings.max_nodes} nodes of {types}, image {settings.image}, bucket {settings.bucket}"
    fleet += f", ended after {settings.autostop} with no job" * (settings.autostop != template.NEVER)
    return [Change(f"{'Replace' if old else 'Write'} {file}: {fleet}", lambda: _replace(file, old, text))]


def _upgrade(file: Path, old: str, given: "Choices", earlier: "Choices") -> list["Change"]:
    """An edited file gains only --autostop and the start settings that it lacks, if it is recognisably one of ours."""
    from elastic_agent.aws import upgrade
    from elastic_agent.aws.changes import Change

    text = upgrade.patched(old) if earlier.bucket else old
    settings = list(upgrade.missing(cluster_file.load(file)).values()) if text != old else []
    unwritten = [flag for key, flag in _OPTIONS.items() if getattr(given, key) not in (None, getattr(earlier, key))]
    if given.autostop and given.autostop != earlier.autostop:
        if earlier.region and (changed := upgrade.with_autostop(text, given.autostop)) != text:
            text, settings = changed, [*settings, f"--autostop {given.autostop}"]
        else:
            unwritten.append("--autostop")
    effect = f", and it does not get {', '.join(unwritten)}" if unwritten else ""
    complain(f"Warning: {file} has been edited, so its values stay as they are{effect}. Give --output for a new file.")
    if text == old:
        return []
    newline = "\r\n" if b"\r\n" in file.read_bytes() else "\n"
    summary = "\n    ".join([f"Add to the start commands in {file}, keeping your edits:", *settings])
    return [Change(summary, lambda: _replace(file, old, text, newline))]


def _replace(file: Path, old: str, text: str, newline: str | None = None) -> None:
    """Neither an edit that was made during the question nor a full disk may cost the user their file."""
    if (cluster_file.read(file) if file.exists() else "") != old:
        raise ElasticError(f"{file} has changed since `init` read it, so it is left as it is. Run `init` again.")
    target = file.resolve()  # A symbolic link stays one.
    partial = target.with_name(f".{target.name}-{os.getpid()}")
    try:
        partial.touch()
        if target.exists():
            shutil.copymode(target, partial)
        partial.write_text(text, "utf-8", newline=newline)
        partial.replace(target)
    except OSError as error:
        raise ElasticError(f"Cannot write {file}: {error.strerror}. Put that right and run `init` again.") from None
    finally:
        partial.unlink(missing_ok=True)


def _checked(option: str, text: str | None, pattern: str, example: str) -> str | None:
    if text is not None and not re.fullmatch(pattern, text.strip().lower()):
        raise ElasticError(f"{option} takes a value such as {example}, not {text!r}.")
    return text and text.strip().lower()


def _autostop(text: str) -> str:
    """Returns the time as one word, since it goes into a shell command."""
    if (seconds := options.duration_unless(template.NEVER, "--autostop", text, least=30)) is None:
        return template.NEVER
    whole = round(seconds)
    return next(f"{whole // size}{unit}" for unit, size in (("h", 3600), ("m", 60), ("s", 1)) if whole % size == 0)


def _each(given: list[str] | None) -> list[str]:
    return [part.strip() for text in given or () for part in text.split(",")]


def _bucket(option: str, text: str) -> str:
    if not (found := re.fullmatch(_BUCKET, re.sub(r"^S3:", "s3:", text.strip()))):
        raise ElasticError(f"{option} takes a whole bucket's name, such as my-bucket, not {text!r}.")
    return found[1]


def _key(text: str) -> str:
    if not re.fullmatch(_KEY, text, re.ASCII):
        raise ElasticError(
            f"--kms-key takes a key's ARN, such as arn:aws:kms:REGION:ACCOUNT:key/ID, not {text!r}. "
            "For an alias or an id, `aws kms describe-key --key-id` prints it."
        )
    return text


def _ask() -> None:
    try:
        agreed = typer.confirm("Go ahead?")
    except typer.Abort:  # Typer also raises this when there is no terminal.
        agreed = False
    if not agreed:
        raise ElasticError("Nothing was changed. Answer y, or give --yes, to go ahead.")
