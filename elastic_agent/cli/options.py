"""Turns options as users type them into values, or into one clear message."""

from __future__ import annotations

import math
import os
import re
import secrets
from pathlib import Path

from autoscaler.trace import BadTrace, Trace, read_trace
from elastic_agent.protocol.errors import ElasticError

_SECONDS = {
    **dict.fromkeys(("ms",), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
}


def duration(option: str, text: str, least: float = 0.001) -> float:
    part = r"(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*"
    cleaned = text.strip().lower()
    parts = re.findall(part, cleaned) if len(cleaned) < 50 and re.fullmatch(f"(?:{part})+", cleaned) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise ElasticError(f"{option} takes a time with its unit, such as 5s, 10m or 1h, not {text!r}.")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds < least:
        raise ElasticError(f"{option} must be at least {least:g}s, not {text.strip()}.")
    return seconds


def workers(text: str | None) -> tuple[int, int | None]:
    if text is None:
        return 1, None
    if not (match := re.fullmatch(r"\s*(\d{1,6})\s*(?::\s*(\d{1,6})\s*)?", text)):
        raise ElasticError(f"--workers takes N or MIN:MAX, such as 4 or 2:8, not {text!r}.")
    fewest, most = int(match[1]), int(match[2] or match[1])
    if fewest < 1:
        raise ElasticError(f"--workers {text.strip()}: a job needs at least 1 worker.")
    if fewest > most:
        raise ElasticError(
            f"--workers {text.strip()}: the minimum is above the maximum. Write MIN:MAX, as in {most or 1}:{fewest}."
        )
    return fewest, most


def storage(text: str | None, on_this_machine: bool) -> str | None:
    if text is None:
        return None
    scheme, separator, rest = text.strip().partition("://")
    if separator and scheme.lower() == "s3" and re.fullmatch(r"[\w.-]+(/.*)?", rest):
        return "s3://" + "/".join(filter(None, rest.split("/")))
    if separator or not scheme or scheme.lower().startswith("s3:"):
        raise ElasticError(f"--storage takes s3://BUCKET/PREFIX or a folder, not {text!r}.")
    # A `~` that the shell left alone means the home on the cluster's head.
    if scheme.startswith("~") and not on_this_machine:
        return scheme
    return os.path.abspath(os.path.expanduser(scheme))


def address(text: str) -> str:
    scheme, separator, rest = text.strip().rstrip("/").partition("://")
    if separator:
        return f"{scheme.lower()}://{rest}"
    return scheme if scheme == "auto" else f"http://{scheme}"


def environment(settings: list[str]) -> dict[str, str]:
    env = {}
    for setting in settings:
        name, separator, value = setting.partition("=")
        if not separator or not re.fullmatch(r"[A-Za-z_]\w*", name.strip(), re.ASCII):
            # The value may be a secret, so it is not repeated.
            raise ElasticError("--env takes NAME=VALUE, where NAME has only letters, digits and '_'.")
        env[name.strip()] = value
    return env


def requirements(file: Path | None, including: tuple[Path, ...] = ()) -> list[str]:
    """Ray takes the lines and not the file, so other files that it names are read here."""
    if file is None:
        return []
    if file.resolve() in including:
        raise ElasticError(f"--requirements {file} includes itself.")
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise ElasticError(f"Cannot read --requirements {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ElasticError(f"--requirements {file} is not UTF-8 text. Save it as UTF-8.") from None
    found = []
    for line in filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)):
        if nested := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", line):
            found += requirements(file.parent / nested[1], (*including, file.resolve()))
        elif re.match(r"(-c|--constraint|-e|--editable)(?!.*://)|\.", line):
            raise ElasticError(f"--requirements {file}: {line!r} names a local path, which the nodes do not have.")
        else:
            found.append(line)
    return found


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
            f"The trace {file} never has more than {max(found.nodes)} nodes, and the job needs {fewest}."
        )
    return found


def script_and_folder(script: Path, working_dir: Path | None) -> tuple[Path, Path]:
    if not script.is_file():
        raise ElasticError(f"The script {script} {'is a folder' if script.is_dir() else 'does not exist'}.")
    script = script.parent.resolve() / script.name
    if working_dir is None:
        return script, script.parent
    if not working_dir.is_dir():
        raise ElasticError(f"--working-dir {working_dir} is not a folder.")
    if not script.is_relative_to(working_dir.resolve()):
        raise ElasticError(f"The script {script} is outside --working-dir {working_dir}, so it would not be sent.")
    return script, working_dir.resolve()


def new_name(script: Path) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "-", script.stem).strip("-")[:40]
    return f"{stem or 'job'}-{secrets.token_hex(3)}"
