"""The commands that start a job. Ray is imported only once the options are known to be good."""

import tempfile
from pathlib import Path
from typing import Annotated, cast

import typer

from elastic_agent.cli import destination
from elastic_agent.cli.parameters import Address, Cluster, Env, Local, Module, Name, Script, Storage, Without
from elastic_agent.client import checkpoint_options, options, paths
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.manifest import KEPT
from elastic_agent.protocol.spec import Submission, check_name
from elastic_agent.storage.environment import default_storage

GoBack = Annotated[str | None, typer.Option(metavar="N|best", help="Go back to this checkpoint of the job.")]
SkipData = Annotated[
    list[str] | None, typer.Option(metavar="FROM:TO", help="Skip the steps between these. May be repeated.")
]


def submit(
    context: typer.Context,
    script: Script,
    args: Annotated[list[str] | None, typer.Argument(metavar="-- SCRIPT_ARGS", help="Passed to the script.")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of SCRIPT and options.")] = None,
    module: Module = False,
    name: Annotated[str | None, typer.Option(help="The same name and storage resume a job.")] = None,
    workers: Annotated[str | None, typer.Option(metavar="N|MIN:MAX|A,B", help="[default: 1 to all that fit]")] = None,
    gpus_per_worker: Annotated[int | None, typer.Option(min=0, max=1, help="[default: 1 if there are GPUs]")] = None,
    cpus_per_worker: Annotated[int | None, typer.Option(min=1, help="Also the thread count.")] = None,
    gpu: Annotated[
        list[str] | None, typer.Option(metavar="TYPE", help="Only these, such as A10G or g5.xlarge. May be repeated.")
    ] = None,
    storage: Storage = None,
    sync: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Also store this outside path. May be repeated.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Neither send nor store. May be repeated.")
    ] = None,
    without: Without = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="S3_URL:FOLDER", help="Copy this to each node first. May be repeated.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A variable that may start again. May be repeated.")
    ] = None,
    resume_args: Annotated[
        str | None, typer.Option(metavar="'ARGS'", help="Added on a restart. {latest} is the newest save.")
    ] = None,
    checkpoint_every: Annotated[str, typer.Option(metavar="TIME|auto", help="Such as 5s, 10m or 1h.")] = "auto",
    keep: Annotated[str, typer.Option(metavar="N", help="How many of the newest checkpoints stay.")] = str(KEPT),
    keep_every: Annotated[
        str | None, typer.Option(metavar="STEPS", help="Save at each multiple of this, and keep those.")
    ] = None,
    start_from: Annotated[
        str | None, typer.Option("--from", metavar="JOB[@STEP]", help="Begin from another job's checkpoint.")
    ] = None,
    step: GoBack = None,
    skip_data: SkipData = None,
    drop: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A saved object to go on without. May be repeated.")
    ] = None,
    heartbeat_timeout: Annotated[str, typer.Option(metavar="TIME", help="Drop a worker silent for this long.")] = "3s",
    step_timeout: Annotated[
        str, typer.Option(metavar="TIME|auto", help="Restart a rank that hangs for this long.")
    ] = "auto",
    idle_timeout: Annotated[
        str, typer.Option(metavar="TIME|never", help="End a script that does no work for this long.")
    ] = "15m",
    storage_timeout: Annotated[str, typer.Option(metavar="TIME", help="Fail if storage fails for this long.")] = "1h",
    max_failures: Annotated[int, typer.Option(min=0, help="Retries after exceptions. Losses are not counted.")] = 2,
    address: Address = None,
    cluster: Cluster = None,
    local: Local = False,
    chaos: Annotated[str | None, typer.Option(metavar="TIME", help="Lose a node this often. Implies --local.")] = None,
    replay: Annotated[
        Path | None, typer.Option(metavar="TRACE", help="Follow a capacity trace. Implies --local.")
    ] = None,
    speed: Annotated[float, typer.Option(help="How many times faster than life to replay it.")] = 1,
    on_demand_after: Annotated[str | None, typer.Option(metavar="TIME", help="Hold MIN on demand after this.")] = None,
    budget: Annotated[str | None, typer.Option(metavar="DOLLARS", help="Save and stop before spending more.")] = None,
    notify: Annotated[
        str | None, typer.Option(metavar="URL", help="A webhook to tell of the job's end or a long wait.")
    ] = None,
    working_dir: Annotated[Path | None, typer.Option(help="The folder to send. [default: the script's]")] = None,
    requirements: Annotated[
        str | None, typer.Option(metavar="FILE|none", help="Packages to install. [default: the folder's, on AWS]")
    ] = None,
    env: Env = None,
    down: Annotated[bool, typer.Option(help="End the cluster after the job.", show_default=False)] = False,
    detach: Annotated[bool, typer.Option(help="Return once the job has started.", show_default=False)] = False,
) -> None:
    """Run a training script, and follow it to its end."""
    where = destination.choose(address, cluster, local or chaos is not None or replay is not None)
    _check_detach(detach, where)
    target, file, folder = paths.target(script, module, working_dir)
    title = file.stem if file else target
    settings = cast(options.JobOptions, {key: context.params[key] for key in options.JobOptions.__annotations__})
    spec = options.job_spec(target, module, args or (), title, settings, on_this_machine=where is None)
    options.check_down(down, spec.storage, embedded=where is None)
    if (trace := paths.trace(replay, speed, spec.min_workers)) and not spec.max_workers:
        spec = spec.model_copy(update={"max_workers": max(trace.nodes)})
    packages = paths.requirements(requirements, folder)
    variables, webhook = options.environment(env or []), options.webhook(notify)
    submission = Submission(
        spec=spec,
        env=variables,
        requirements=packages or (),
        finds_requirements=packages is None,
        notify=webhook,
        down=down,
    )
    period = None if chaos is None else options.duration("--chaos", chaos)

    from elastic_agent.filesync import revision, selection

    chosen = selection.select(
        folder,
        file,
        exclude=spec.unsent,
        without=options.without(without),
        storage=spec.storage or default_storage(),
        env=submission.env,
        webhook=webhook,
        job_file=config and config.expanduser(),
    )

    from elastic_agent.cli.commands import submit as submitting

    package = submitting.JobPackage(revision.revised(submission, chosen.inventory), chosen)
    raise typer.Exit(submitting.run(package, where, detach, submitting.Faults(period, trace, speed)))


def resume(
    name: Name,
    storage: Storage = None,
    workers: Annotated[str | None, typer.Option(metavar="N|MIN:MAX|A,B", help="[default: as before]")] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="DOLLARS|none", help="For all runs. [default: as before]")
    ] = None,
    step: GoBack = None,
    skip_data: SkipData = None,
    keep: Annotated[str | None, typer.Option(metavar="N", help="[default: as before]")] = None,
    keep_every: Annotated[str | None, typer.Option(metavar="STEPS|none", help="[default: as before]")] = None,
    notify: Annotated[str | None, typer.Option(metavar="URL|none", help="Never stored, so give it again.")] = None,
    address: Address = None,
    cluster: Cluster = None,
    local: Local = False,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME[=VALUE]", help="Any not given are asked for.")] = None,
    working_dir: Annotated[
        Path | None, typer.Option(help="Has the files that were never stored. [default: the current folder]")
    ] = None,
    without: Without = None,
    down: Annotated[bool, typer.Option("--down", help="End the cluster after the job.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return once the job has started.")] = False,
) -> None:
    """Go on with a job on any cluster, from the code and options in its storage."""
    name, where = check_name(name), destination.choose(address, cluster, local)
    _check_detach(detach, where)
    location = options.storage(storage, on_this_machine=True)
    if isinstance(where, Path):
        location = destination.storage_to_resume(where, name, location)
    options.check_down(down, location, embedded=where is None)
    if where and not location:
        raise ElasticError("On a cluster, resume needs the --storage that the job was saved in.")
    variables = options.environment(env or [])
    options.workers(workers)
    options.webhook(notify)
    source, dropped = paths.folder(working_dir or Path()), options.without(without)
    # These two hold for one run, so the stored ones are replaced even if none is given.
    changes: dict[str, object] = {
        "go_back_to": checkpoint_options.step(step),
        "skip_data": checkpoint_options.skip_data(skip_data or ()),
    }
    if budget is not None:
        changes["budget"] = options.budget(budget)
    if keep is not None:
        changes["keep"] = checkpoint_options.count("--keep", keep, "checkpoints")
    if keep_every is not None:
        changes["keep_every"] = checkpoint_options.keep_every(keep_every)

    from elastic_agent.cli.commands import submit as submitting
    from elastic_agent.cli.commands.resume import stored_package

    with tempfile.TemporaryDirectory() as folder:
        location = location or default_storage()
        package = stored_package(name, location, workers, variables, Path(folder), source, dropped, notify, down)
        raise typer.Exit(submitting.run(package.with_settings(**changes), where, detach, submitting.Faults()))


def _check_detach(detach: bool, where: str | Path | None) -> None:
    if detach and where is None:
        raise ElasticError("--detach needs --address or --cluster: the embedded cluster ends with this command.")
