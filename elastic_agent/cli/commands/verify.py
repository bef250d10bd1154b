"""`elastic-train verify`: whether a script's first steps come out the same through faults."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from elastic_agent.cli import destination
from elastic_agent.cli.parameters import Env, Module, Script
from elastic_agent.cli.render.display import say
from elastic_agent.client import options, paths
from elastic_agent.protocol.errors import ElasticError


def verify(
    script: Script,
    args: Annotated[list[str] | None, typer.Argument(metavar="[-- SCRIPT_ARGS]", help="Passed to the script.")] = None,
    module: Module = False,
    steps: Annotated[int, typer.Option(min=3, max=1000, help="How many of its first steps to compare.")] = 8,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="State or a file that may differ. May be repeated.")
    ] = None,
    resume_args: Annotated[str | None, typer.Option(metavar="'ARGS'", help="As for submit.")] = None,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="Give up on a run after this long.")] = "10m",
    working_dir: Annotated[Path | None, typer.Option(help="As for submit. [default: the script's]")] = None,
    env: Env = None,
) -> None:
    """Check on this machine that losing nodes would not change what a script trains."""
    target, file, folder = paths.target(script, module, working_dir)
    variables, seconds = options.environment(env or []), options.duration("--timeout", timeout, least=1)
    if sys.platform != "linux":
        raise ElasticError(
            "verify runs the script's workers on this machine, which needs Linux. Use a Linux container."
        )
    destination.stay_local()

    from elastic_agent.filesync import selection
    from elastic_agent.verify import trial, verification

    for ending in (signal.SIGTERM, signal.SIGHUP):  # These signals must clean up as Ctrl-C does.
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    files = list(selection.select(folder, file).files.values())
    code = trial.TrialScript(
        target, folder, files, module, tuple(args or ()), variables, options.resume_args(resume_args)
    )
    names = [name.strip() for name in ignore or ()]
    report = verification.verify(verification.Request(code, steps, seconds, names), say)
    say(report.text())
    raise typer.Exit(0 if report.matches else 1)
