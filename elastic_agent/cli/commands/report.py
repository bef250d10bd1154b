"""`elastic-train report`: writes a job's history as one HTML page."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastic_agent.cli.parameters import Name, Where
from elastic_agent.cli.render.display import complain, say
from elastic_agent.client import paths
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import check_name

if TYPE_CHECKING:
    from elastic_agent.cli.lookup import FoundJob
    from elastic_agent.cli.render.html.past import Past


def report(
    where: Where,
    name: Name,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .html file. [default: NAME.html]")] = None,
) -> None:
    """Write one HTML page of a job's metrics, preemptions, time and cost. With --storage, it needs no cluster."""
    from elastic_agent.cli import lookup
    from elastic_agent.cli.render.html.document import OPENING, render

    target = Path(os.path.expanduser(output or f"{check_name(name)}.html"))
    _check_target(target, OPENING.encode())
    if location := where.storage_alone():
        past = _read(lookup.find(check_name(name), None, location))
    else:
        with where.find(name) as job:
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
    """Refuses to overwrite any file but an earlier report."""
    paths.output_file(target, (".html", ".htm"), "an .html")
    paths.writable_folder("--output", target.parent)
    if os.path.isfile(target):
        with target.open("rb") as file:
            if not opening.startswith(file.read(len(opening))):
                raise ElasticError(f"{target} exists, and is not a report. Remove it, or give another --output.")
