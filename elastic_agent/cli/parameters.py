"""The parameters that commands share, and the job that they name."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from elastic_agent.aws.cluster_file import ClusterDown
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
Json = Annotated[bool, typer.Option("--json", help="For programs.")]


@dataclass(frozen=True)
class Where:
    """The options that say where to look for a job. A command gets them through `with_where`."""

    address: Address = None
    cluster: Cluster = None
    local: Local = False
    storage: Storage = None

    def destination(self) -> str | Path | None:
        return destination.choose(self.address, self.cluster, self.local)

    def location(self) -> str | None:
        return options.storage(self.storage, on_this_machine=True)

    def storage_alone(self) -> str | None:
        """The --storage, for a command that then needs no cluster and so can do without a broken ./cluster.yaml."""
        if location := self.location():
            try:
                self.destination()  # This settles where credentials may come from.
            except ElasticError:
                if self.address or self.cluster:
                    raise
                destination.stay_local()
        return location

    @contextlib.contextmanager
    def find(self, name: str) -> Iterator["FoundJob"]:
        name, cluster = check_name(name), self.destination()
        if cluster and self.storage and self.storage.strip().startswith("~"):
            raise ElasticError(
                f"--storage {self.storage} could be on this machine or on the cluster's head. Give its full path."
            )
        location = self.location()
        from elastic_agent.cli import lookup

        with contextlib.ExitStack() as stack:
            try:
                job = lookup.find(name, stack.enter_context(destination.reach(cluster)), location)
            except ElasticError as error:
                if isinstance(error, ClusterDown) and isinstance(cluster, Path) and not location:
                    job = lookup.find_without_head(name, cluster, error)
                elif not (cluster and location) or isinstance(error, lookup.NoSuchJob | StorageError):
                    raise
                else:
                    complain(f"Reading {location} without the cluster. {error}")
                    job = lookup.find(name, None, location)
            yield job


def with_where(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of `Where` as options, in place of the command's first parameter."""
    own, shared = inspect.signature(command).parameters, inspect.signature(Where).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(Where(**{name: given.pop(name) for name in shared}), **given)

    run.__signature__ = inspect.Signature([*own.values(), *shared.values()][1:])  # type: ignore[attr-defined]
    return run
