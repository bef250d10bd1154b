"""The commands that fetch what a job made."""

import os
from pathlib import Path
from typing import Annotated

import typer

from elastic_agent.cli.parameters import Name, Where
from elastic_agent.cli.render.display import say
from elastic_agent.client import paths
from elastic_agent.protocol.spec import check_name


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
    step: Annotated[int | None, typer.Option(min=0, help="Which checkpoint. [default: the newest]")] = None,
    objects: Annotated[
        list[str] | None, typer.Option("--object", metavar="NAME", help="As given to job.track. [default: the model]")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a checkpoint's weights as one file, for load_state_dict. With --storage, it needs no cluster."""
    if not (location := where.storage_alone()):
        with where.find(name) as job:
            location = job.location()

    from elastic_agent.cli.commands import export as exporting

    target = Path(os.path.expanduser(output or f"{name}.safetensors"))
    say(exporting.export(check_name(name), location, target, step, objects or [], force))
