"""The commands and their options. Ray is imported only once the options are known to be good."""

import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastic_agent.cli import options
from elastic_agent.cli.display import LogPrinter, complain, describe, describe_cancelled, say
from elastic_agent.protocol.errors import ElasticError, StorageError
from elastic_agent.protocol.spec import JobSpec, Submission, check_name

if TYPE_CHECKING:
    from elastic_agent.cli.lookup import FoundJob

app = typer.Typer(
    help="Train on nodes that come and go, and end with the same model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The job's name.")]
Address = Annotated[str | None, typer.Option(metavar="URL", help="A Ray cluster's dashboard. [default: $RAY_ADDRESS]")]
Local = Annotated[bool, typer.Option("--local", help="Use this machine, whatever $RAY_ADDRESS says.")]
Storage = Annotated[str | None, typer.Option(metavar="PLACE", help="s3://BUCKET/PREFIX, or a folder.")]


@app.command()
def submit(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="The training script.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[-- SCRIPT_ARGS]", help="Passed to the script.")] = None,
    name: Annotated[str | None, typer.Option(help="The same name and storage resume a job.")] = None,
    workers: Annotated[str | None, typer.Option(metavar="N|MIN:MAX", help="[default: 1 to all that fit]")] = None,
    gpus_per_worker: Annotated[int | None, typer.Option(min=0, max=1, help="[default: 1 if there are GPUs]")] = None,
    cpus_per_worker: Annotated[int | None, typer.Option(min=1, help="Also the thread count.")] = None,
    storage: Storage = None,
    checkpoint_every: Annotated[str, typer.Option(metavar="TIME|auto", help="Such as 5s, 10m or 1h.")] = "auto",
    heartbeat_timeout: Annotated[str, typer.Option(metavar="TIME", help="Drop a worker silent for this long.")] = "3s",
    storage_timeout: Annotated[str, typer.Option(metavar="TIME", help="Fail if storage fails for this long.")] = "1h",
    max_failures: Annotated[int, typer.Option(min=0, help="Retries after exceptions. Losses are not counted.")] = 2,
    address: Address = None,
    local: Local = False,
    chaos: Annotated[str | None, typer.Option(metavar="TIME", help="Kill a node this often. Implies --local.")] = None,
    working_dir: Annotated[Path | None, typer.Option(help="The folder to send. [default: the script's]")] = None,
    requirements: Annotated[Path | None, typer.Option(help="A pip requirements file to install.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="May be repeated.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="Return once the job has started.")] = False,
) -> None:
    """Run a training script, and follow it to its end."""
    url = _cluster_url(address, local or chaos is not None)
    if detach and url is None:
        raise ElasticError("--detach needs --address: the embedded cluster ends with this command.")
    script, folder = options.script_and_folder(script, working_dir)
    fewest, most = options.workers(workers)
    automatic = checkpoint_every.strip().lower() == "auto"
    spec = JobSpec(
        name=options.new_name(script) if name is None else check_name(name),
        script=str(script.relative_to(folder)),
        args=tuple(args or ()),
        storage=options.storage(storage, on_this_machine=url is None),
        min_workers=fewest,
        max_workers=most,
        gpus_per_worker=gpus_per_worker,
        cpus_per_worker=cpus_per_worker,
        checkpoint_every=None if automatic else options.duration("--checkpoint-every", checkpoint_every),
        heartbeat_timeout=options.duration("--heartbeat-timeout", heartbeat_timeout, least=0.5),
        storage_timeout=options.duration("--storage-timeout", storage_timeout, least=1),
        max_failures=max_failures,
        client_torch=version("torch"),
    )
    submission = Submission(spec=spec, env=options.environment(env or []))
    period = None if chaos is None else options.duration("--chaos", chaos)
    packages = options.requirements(requirements)

    from elastic_agent.cli import submit as submitting
    from elastic_agent.cluster import bundle

    parcel = submitting.Parcel(submission, folder, bundle.list_files(folder, script), packages)
    raise typer.Exit(
        submitting.submit_remote(parcel, url, detach) if url else submitting.submit_embedded(parcel, period)
    )


@app.command()
def status(
    name: Name,
    as_json: Annotated[bool, typer.Option("--json", help="For programs.")] = False,
    address: Address = None,
    local: Local = False,
    storage: Storage = None,
) -> None:
    """Show what a job is doing."""
    found = _find(name, address, local, storage).status
    say(json.dumps(found.model_dump(), indent=2) if as_json else describe(found))


@app.command()
def logs(
    name: Name,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends; exit as submit does.")] = False,
    address: Address = None,
    local: Local = False,
    storage: Storage = None,
) -> None:
    """Print a job's output and events, those of lost nodes included."""
    from elastic_agent.cli import lookup

    job, printer = _find(name, address, local, storage), LogPrinter()
    job.show_log(printer)
    if follow:
        raise typer.Exit(lookup.follow_found(job, printer))


@app.command()
def cancel(name: Name, address: Address = None, local: Local = False, storage: Storage = None) -> None:
    """Save a checkpoint and stop a job. Submitting its name again resumes it."""
    from elastic_agent.cli import lookup

    job = _find(name, address, local, storage)
    ended = job.status if job.status.ended else lookup.cancel(job)
    say(describe_cancelled(ended) if ended.state == "cancelled" else f"Job {name} has already {ended.state}.")


@app.command()
def download(
    name: Name,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A folder. [default: ./NAME]")] = None,
    checkpoint: Annotated[bool, typer.Option("--checkpoint", help="The newest checkpoint instead.")] = False,
    address: Address = None,
    local: Local = False,
    storage: Storage = None,
) -> None:
    """Fetch the files that a job wrote to job.output_dir."""
    say("\n".join(_find(name, address, local, storage).download(output or Path(name), checkpoint)))


def _cluster_url(address: str | None, local: bool) -> str | None:
    if local and address:
        raise ElasticError("--address names another cluster, while --local and --chaos mean this machine. Give one.")
    address = None if local else address or os.environ.get("RAY_ADDRESS")
    if address is None or not address.strip():
        # Nothing here is to ask a cloud's metadata service for credentials, unless the user says so.
        if "AWS_EC2_METADATA_SERVICE_ENDPOINT" not in os.environ:
            os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        return None
    return options.address(address)


def _find(name: str, address: str | None, local: bool, storage: str | None) -> "FoundJob":
    name, url = check_name(name), _cluster_url(address, local)
    from elastic_agent.cli import lookup

    return lookup.find(name, url, options.storage(storage, on_this_machine=True))


def main() -> None:
    try:
        app()
    except StorageError as error:
        complain(f"Error: this machine {error}.")
        sys.exit(1)
    except (ElasticError, OSError) as error:
        complain(f"Error: {error}")
        sys.exit(1)
