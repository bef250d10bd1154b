"""Registers the commands. Their modules import Ray, torch and boto3 only inside a command, so help is quick."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from elastic_agent.cli.commands import doctor, init, jobs, report, results, running, simulate, starting, verify
from elastic_agent.cli.configurable import ConfigurableCommand
from elastic_agent.cli.parameters import with_where
from elastic_agent.cli.render.display import OutputLost, complain, say
from elastic_agent.protocol.errors import ElasticError, StorageError

app = typer.Typer(
    help="Train on nodes that come and go, and end with the same model.",
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=ConfigurableCommand)(starting.submit)
app.command()(starting.resume)
app.command()(verify.verify)
app.command("list")(with_where(jobs.list_jobs))
app.command()(with_where(running.status))
app.command()(with_where(jobs.logs))
app.command()(with_where(jobs.events))
app.command()(with_where(jobs.metrics))
app.command()(with_where(running.stacks))
app.command()(running.scale)
app.command()(with_where(running.cancel))
app.command()(with_where(results.checkpoints))
app.command()(with_where(results.download))
app.command()(with_where(results.export))
app.command()(with_where(report.report))
app.command()(with_where(jobs.delete))
app.command()(init.init)
app.command()(doctor.doctor)
app.command()(simulate.simulate)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"elastic-train {version('elastic-train')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    pass


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A script may print what this locale has no letters for.
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="elastic-train", standalone_mode=False) or 0)
    except (typer.TyperException, typer.Abort, ElasticError, OSError) as error:
        complain(f"Error: {_explain(error)}")
        sys.exit(getattr(error, "exit_code", 1))


def _explain(error: Exception) -> str:
    match error:
        case typer.TyperException():
            known = typer.main.get_group(app).commands
            command = " ".join(["elastic-train", *(word for word in sys.argv[1:2] if word in known)])
            message = " ".join(error.format_message().split())
            return f"{message}{'.' * (not message.endswith(('.', '?', '.)')))} See `{command} --help`."
        case typer.Abort():
            return "The input ended before an answer, so nothing was done. Give the answer as an option."
        case StorageError():
            return f"this machine {error}. Check --storage, and this machine's access to it."
        case OutputLost():
            return f"Cannot write the output: {error.strerror}. Send it somewhere else."
        case OSError() if error.filename:
            return f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions."
    return str(error)
