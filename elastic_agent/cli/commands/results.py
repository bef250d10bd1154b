"""The commands that fetch what a job made."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from elastic_agent.cli.parameters import Json, Name, Where
from elastic_agent.cli.render.display import complain, say
from elastic_agent.client import checkpoint_options, paths
from elastic_agent.protocol.spec import check_name


def checkpoints(where: Where, name: Name, as_json: Json = False) -> None:
    """List a job's checkpoints, and why each is kept. This machine must be able to read its storage."""
    from elastic_agent.cli import lookup
    from elastic_agent.cli.render import listings
    from elastic_agent.jobstore import listing

    found = listing.summaries(lookup.find(check_name(name), None, _location(where, name)).stored(), complain)
    say(json.dumps([each.model_dump() for each in found], indent=2) if as_json else listings.checkpoints(found))


def download(
    where: Where,
    name: Name,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A folder. [default: ./NAME]")] = None,
    checkpoint: Annotated[bool, typer.Option("--checkpoint", help="The newest checkpoint instead.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite local files that differ.")] = False,
) -> None:
    """Fetch the files that a job wrote."""
    target = Path(os.path.expanduser(output or check_name(name)))
    paths.writable_folder("--output", target)
    with where.find(name) as job:
        say("\n".join(job.download(target, checkpoint, force)))


def export(
    where: Where,
    name: Name,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .safetensors or .pt file. [default: NAME.safetensors]")
    ] = None,
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Which checkpoint. [default: the newest]")] = None,
    objects: Annotated[
        list[str] | None, typer.Option("--object", metavar="NAME", help="As given to job.track. [default: the model]")
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Leave out the frozen parameters. A PEFT model's -o may be a folder.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a checkpoint's weights as one file, for load_state_dict. With --storage, it needs no cluster."""
    chosen, location = checkpoint_options.step(step), _location(where, name)

    from elastic_agent.cli.commands import export as exporting

    target = output and Path(os.path.expanduser(output))
    say(exporting.export(check_name(name), location, target, chosen, objects or [], force, adapter))


def _location(where: Where, name: str) -> str:
    if location := where.storage_alone():
        return location
    with where.find(name) as job:
        return job.location()
