"""The parameters that commands share, and the job that they name."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastic_agent.cli import destination
from elastic_agent.cli.render.display import complain
from elastic_agent.client import options
from elastic_agent.protocol.errors import ElasticError, StorageError
from elastic_agent.protocol.spec import check_name
from elastic_agent.storage.environment import default_storage, home

if TYPE_CHECKING:
    from elastic_agent.cli.lookup import FoundJob


def _names_here(incomplete: str) -> list[str]:
    """The jobs that this machine's own disk knows of. Completion must not wait for a network."""
    notes, folders = (home() / "local").glob("*.json"), Path(default_storage()).glob("*/")
    names = {note.stem for note in notes} | {folder.name for folder in folders}
    return sorted(name for name in names if name.startswith(incomplete) and re.fullmatch(r"\w[\w.-]*", name))


Script = Annotated[Path, typer.Argument(metavar="SCRIPT", help="The training script.")]
Module = Annotated[bool, typer.Option("--module", "-m", help="SCRIPT is a module, as for `python -m`.")]
Env = Annotated[
    list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="NAME alone takes the shell's value. May be repeated.")
]
Without = Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Run without these files. May be repeated.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The job's name.", autocompletion=_names_here)]
Address = Annotated[str | None, typer.Option(metavar="URL", help="A Ray cluster's dashboard. [default: $RAY_ADDRESS]")]
Cluster = Annotated[Path | None, typer.Option(metavar="FILE", help="What `ray up` was given. [default: cluster.yaml]")]
Local = Annotated[bool, typer.Option("--local", help="Use this machine, whatever other cluster there is.")]
Storage = Annotated[str | None, typer.Option(metavar="PLACE", help="s3://BUCKET/PREFIX, or a folder.")]


@contextlib.contextmanager
def find_job(
    name: str, address: str | None, cluster: Path | None, local: bool, storage: str | None
) -> Iterator["FoundJob"]:
    name, where = check_name(name), destination.choose(address, cluster, local)
    if where and storage and storage.strip().startswith("~"):
        raise ElasticError(
            f"--storage {storage} could be on this machine or on the cluster's head. Give its full path."
        )
    location = options.storage(storage, on_this_machine=True)
    from elastic_agent.cli import lookup

    with contextlib.ExitStack() as stack:
        try:
            job = lookup.find(name, stack.enter_context(destination.reach(where)), location)
        except ElasticError as error:
            if not (where and location) or isinstance(error, lookup.NoSuchJob | StorageError):
                raise
            complain(f"Reading {location} without the cluster. {error}")
            job = lookup.find(name, None, location)
        yield job
