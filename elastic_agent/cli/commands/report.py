"""`elastic-train report`: a job's past as one HTML page."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastic_agent.cli import destination
from elastic_agent.cli.parameters import Address, Cluster, Local, Name, Storage, find_job
from elastic_agent.cli.render.display import complain, say
from elastic_agent.client import options, paths
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import check_name

if TYPE_CHECKING:
    from elastic_agent.cli.lookup import FoundJob
    from elastic_agent.cli.render.html.past import Past


def report(
    name: Name,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .html file. [default: NAME.html]")] = None,
    address: Address = None,
    cluster: Cluster = None,
    local: Local = False,
    storage: Storage = None,
) -> None:
    """Write one HTML page of a job's metrics, preemptions, time and cost. With --storage, it needs no cluster."""
    from elastic_agent.cli import lookup
    from elastic_agent.cli.render.html.document import OPENING, render

    name, location = check_name(name), options.storage(storage, on_this_machine=True)
    target = Path(os.path.expanduser(output or f"{name}.html"))
    _check_target(target, OPENING.encode())
    if location:
        destination.settle_credentials(address, cluster, local)
        past = _read(lookup.find(name, None, location))
    else:
        with find_job(name, address, cluster, local, None) as job:
            past = _read(job)
    for warning in past.damage:
        complain(warning)
    page = render(past)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, "utf-8")
    except OSError as error:
        raise ElasticError(f"Cannot write {target} ({error.strerror}). Give another --output.") from error
    say(f"Wrote {target}.")


def _read(job: "FoundJob") -> "Past":
    from elastic_agent.cli.render.html.past import Past
    from elastic_agent.jobstore.history import reader

    storage, damage = job.stored(), list[str]()
    if not (timeline := reader.read_timeline(storage, damage.append)).runs:
        raise ElasticError(f"Job {job.status.name} has not stored anything yet. Try again once it has started.")
    metrics = reader.read_metrics(storage, damage.append)
    return Past(job.status, timeline, metrics, time.time(), tuple(damage))


def _check_target(target: Path, opening: bytes) -> None:
    """An earlier report is replaced, and nothing else."""
    if str(target).lower().startswith("s3:/"):  # It would become a folder named `s3:`.
        raise ElasticError("--output takes a file on this machine. Write one, and copy it to S3 afterwards.")
    if os.path.isdir(target) or target.suffix.lower() not in (".html", ".htm"):
        raise ElasticError(f"--output takes the name of an .html file, not {target}.")
    paths.writable_folder("--output", target.parent)
    if os.path.isfile(target):
        with target.open("rb") as file:
            if not opening.startswith(file.read(len(opening))):
                raise ElasticError(f"{target} exists, and is not a report. Remove it, or give another --output.")
