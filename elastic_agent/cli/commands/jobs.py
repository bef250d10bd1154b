"""The commands that read what jobs have left, and remove it."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastic_agent.aws.cluster_file import ClusterDown
from elastic_agent.cli import destination
from elastic_agent.cli.parameters import Json, Name, Where
from elastic_agent.cli.render import phrases
from elastic_agent.cli.render.display import LogPrinter, complain, say
from elastic_agent.protocol.errors import ElasticError

if TYPE_CHECKING:
    from elastic_agent.client.jobs_api import Shape

JsonLines = Annotated[bool, typer.Option("--json", help="For programs: one object a line.")]


def list_jobs(where: Where, as_json: Json = False) -> None:
    """Show the jobs of a cluster, or those in a --storage."""
    cluster, location = where.destination(), where.location()
    from elastic_agent.cli import lookup
    from elastic_agent.cli.render import listings

    try:
        with destination.reach(None if location else cluster) as remote:
            jobs = lookup.find_all(remote, location)
    except ClusterDown as down:
        assert isinstance(cluster, Path)
        jobs = lookup.find_all_without_head(cluster, down)
    say(json.dumps([job.model_dump() for job in jobs], indent=2) if as_json else listings.jobs(jobs))


def logs(
    where: Where,
    name: Name,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends; exit as submit does.")] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Only what this rank printed.")] = None,
    as_json: JsonLines = False,
) -> None:
    """Print a job's output and events, those of lost nodes included."""
    from elastic_agent.cli.render import following, listings
    from elastic_agent.cli.render.merging import merged

    printer = listings.JsonPrinter() if as_json else LogPrinter()
    shape: Shape = listings.OfRank(rank) if rank is not None else iter if as_json else merged
    with where.find(name) as job:
        job.show_log(printer, shape)
        if follow:
            raise typer.Exit(following.follow(job, printer, shape))
    if isinstance(shape, listings.OfRank) and not shape.found:
        complain(f"Rank {rank} of job {name} has printed nothing. Leave out --rank for the whole log.")


def events(where: Where, name: Name, as_json: JsonLines = False) -> None:
    """Print what happened to a job: notices, losses, resizes, resumes and failures."""
    from elastic_agent.cli.render.merging import merged

    with where.find(name) as job:
        entries = job.events()
    for entry in entries if as_json else merged(entries):
        when = phrases.moment(entry.time, "%Y-%m-%d %H:%M:%S")
        say(entry.to_json().decode() if as_json else f"{when}  run {entry.run}  {entry.topic:<10}  {entry.text}")


def metrics(
    where: Where,
    name: Name,
    as_json: Annotated[bool, typer.Option("--json", help="Every value: one object for each step.")] = False,
) -> None:
    """Show the numbers that a job has logged. This machine must be able to read its storage."""
    from elastic_agent.cli.render import listings

    with where.find(name) as job:
        found = job.metrics()
    for text in listings.metric_lines(found) if as_json else [listings.metrics(found)]:
        say(text)


def delete(
    where: Where,
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: Json = False,
) -> None:
    """Remove a job that has ended: its checkpoints, outputs, code, logs and metrics."""
    with where.find(name) as job:
        if not job.status.ended:
            raise ElasticError(f"Job {name} is {job.status.state}. End it first, with `elastic-train cancel {name}`.")
        if not (yes or _agrees(f"Delete job {name} from {job.storage or 'the cluster'}, checkpoints included? [y/N]")):
            raise ElasticError(f"Job {name} was not deleted. Answer y, or give --yes.")
        job.delete()
    say(json.dumps({"deleted": name, "storage": job.storage}) if as_json else f"Deleted job {name}.")


def _agrees(question: str) -> bool:
    complain(question)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
