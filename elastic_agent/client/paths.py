"""Checks and reads the files and folders that options name."""

from __future__ import annotations

import difflib
import math
import os
from pathlib import Path

from autoscaler.trace import BadTrace, Trace, read_trace
from elastic_agent.packages.reading import Reader
from elastic_agent.protocol.errors import ElasticError

_NOT_SCRIPTS = {
    **dict.fromkeys((".yaml", ".yml"), "If it is a job file, put --config before it."),
    ".ipynb": "Convert it with `jupyter nbconvert --to script`, or call elastic_agent.submit() in it.",
    ".sh": "Submit the Python file that it starts, with its arguments after --.",
}


def writable_folder(option: str, folder: Path) -> None:
    """Checks that the folder can be written in, or can be made if it does not exist yet."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir():
        raise ElasticError(f"{nearest} is a file. Give {option} a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ElasticError(f"You may not write in {nearest}. Give {option} a folder of yours.")


def output_file(target: Path, suffixes: tuple[str, ...], kind: str) -> None:
    if str(target).lower().startswith("s3:/"):  # It would become a folder named `s3:`.
        raise ElasticError("--output takes a file on this machine. Write one, and copy it to S3 afterwards.")
    if os.path.isdir(target) or target.suffix.lower() not in suffixes:
        raise ElasticError(f"--output takes the name of {kind} file, not {target}.")


def requirements(given: str | None, working_dir: Path) -> tuple[str, ...] | None:
    """Returns the lines of --requirements, or None if that leaves it to the working folder's files."""
    if given is None:
        return None
    return () if given.strip().lower() == "none" else Reader(working_dir).read(Path(given).expanduser())


def trace(file: Path | None, speed: float, fewest: int) -> Trace | None:
    if file is None:
        if speed != 1:
            raise ElasticError("--speed goes with --replay.")
        return None
    if not 0 < speed < math.inf:
        raise ElasticError(f"--speed must be above 0, not {speed:g}.")
    try:
        found = read_trace(file)
    except BadTrace as error:
        raise ElasticError(str(error)) from None
    if max(found.nodes) < fewest:
        raise ElasticError(
            f"The trace {file} never has more than {max(found.nodes)} nodes, and the job needs {fewest}. "
            "Lower --workers."
        )
    return found


def target(script: Path, is_module: bool, working_dir: Path | None) -> tuple[str, Path | None, Path]:
    """Returns the script or module that workers run, the script's file if there is one, and the working folder."""
    if is_module:
        root = folder(working_dir or Path())
        return _module(str(script)), None, root
    file, root = script_and_folder(script, working_dir)
    return str(file.relative_to(root)), file, root


def script_and_folder(script: Path, working_dir: Path | None) -> tuple[Path, Path]:
    if script.is_dir():
        raise ElasticError(f"The script {script} is a folder. Name a Python file in it, or a module with -m.")
    if not script.is_file():
        near = difflib.get_close_matches(str(script), map(str, script.parent.glob("*.py")), 1, 0.8)
        hint = f"Did you mean {near[0]}?" if near else "Give the path of a Python file, or a module with -m."
        raise ElasticError(f"The script {script} does not exist. {hint}")
    if remedy := _NOT_SCRIPTS.get(script.suffix.lower()):
        raise ElasticError(f"{script} is not a Python script. {remedy}")
    script = script.parent.resolve() / script.name
    if working_dir is None:
        return script, script.parent
    if not script.is_relative_to(folder(working_dir)):
        raise ElasticError(
            f"The script {script} is outside --working-dir {working_dir}, so it would not be sent. "
            "Give a folder that holds it."
        )
    return script, working_dir.resolve()


def folder(working_dir: Path) -> Path:
    if not working_dir.is_dir():
        raise ElasticError(f"--working-dir {working_dir} is not a folder. Give the one that holds the code.")
    return working_dir.resolve()


def _module(text: str) -> str:
    name = text.strip()
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise ElasticError(f"-m takes a module's name, such as package.train, not {text!r}.")
    return name
