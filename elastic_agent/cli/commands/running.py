"""The commands that watch and steer a job."""

import json
import shlex
import time
from typing import TYPE_CHECKING, Annotated

import typer

from elastic_agent.cli.parameters import Address, Cluster, Json, Local, Name, Where
from elastic_agent.cli.render.display import complain, describe, describe_cancelled, say
from elastic_agent.client import options
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import worker_range

if TYPE_CHECKING:
    from elastic_agent.cli.lookup import FoundJob

# How long the driver takes to hear from the fleet whether the cluster can ever meet a new minimum.
_TIME_TO_PLAN = 3.0


def status(
    where: Where,
    name: Name,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Until the job ends; exit as submit does.")] = False,
) -> None:
    """Show what a job is doing."""
    with where.find(name) as job:
        if not watch:
            say(json.dumps(job.status.model_dump(), indent=2) if as_json else describe(job.status))
            return
        from elastic_agent.cli.render import following

        raise typer.Exit(following.watch_as_json(job) if as_json else following.watch(job))


def stacks(where: Where, name: Name) -> None:
    """Show where each of a running job's scripts is, thread by thread. The job is not disturbed."""
    with where.find(name) as job:
        if job.status.ended:
            raise ElasticError(f"Job {name} is not running. If it was stuck, its stacks are in `elastic-train logs`.")
        if not job.client:
            raise ElasticError(
                f"No cluster answers for job {name}. If it is starting, try again. Or give its --address."
            )
        say(job.client.stacks(job.relay, job.storage))


def scale(
    name: Name,
    workers: Annotated[str, typer.Argument(metavar="MIN:MAX", help="Or one number, or a list.")],
    address: Address = None,
    cluster: Cluster = None,
    local: Local = False,
) -> None:
    """Change how many workers a running job has."""
    fewest, most, sizes = options.workers(workers, f"scale {name}")
    with Where(address, cluster, local).find(name) as job:
        if job.status.ended or not job.client:
            raise ElasticError(_cannot_scale(job, workers))
        job.client.scale(job.relay, job.storage, fewest, most, sizes)
        say(f"Job {name} is now to have {worker_range(fewest, most, sizes)}.")
        if fewest > job.status.world_size:
            _warn_if_short(job, fewest)


def _cannot_scale(job: "FoundJob", workers: str) -> str:
    name = job.status.name
    if not job.status.ended:
        return f"No cluster answers for job {name}. If it is only starting, try again. If not, give its --address."
    storage = f" --storage {shlex.quote(job.storage)}" if job.storage else ""
    command = f"elastic-train resume {name} --workers {shlex.quote(workers)}{storage} {job.cluster_option}"
    return f"Job {name} is not running: its state is {job.status.state}. To go on with it: {command}"


def _warn_if_short(job: "FoundJob", fewest: int) -> None:
    time.sleep(_TIME_TO_PLAN)
    before, after = job.status, job.again().status
    if after.state == "failed":
        raise ElasticError(f"Job {after.name} failed. {after.reason}")
    if after.state == "waiting":
        old = f"{before.min_workers}:{before.max_workers}" if before.max_workers else "MIN:MAX"
        complain(
            f"Warning: it makes no steps until it has {fewest} workers, and keeps its nodes meanwhile. {after.reason}\n"
            f"To go back: elastic-train scale {after.name} {old} {job.cluster_option}"
        )


def cancel(where: Where, name: Name) -> None:
    """Save a checkpoint and stop a job. Submitting its name again resumes it."""
    from elastic_agent.cli import lookup

    with where.find(name) as job:
        ended = job.status if job.status.ended else lookup.cancel(job)
    say(describe_cancelled(ended) if ended.state == "cancelled" else f"Job {name} has already {ended.state}.")
