"""Adds the start settings of this release to a cluster file that the user has edited, and changes nothing else."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any

import yaml

from elastic_agent.aws import cluster_file, layout
from elastic_agent.aws.template import AUTOSTOP_MODULE, NEVER, PREPARE, PREPARE_MODULE, START_SETTINGS, autostop_command
from elastic_agent.client import yaml_text

_SETUP = ("initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands")
_HEAD = "head_start_ray_commands"
# The shell command that starts Ray, with any path or variables in front of it, and the operator before that.
_RAY_START = re.compile(r"(?:^|(?P<operator>[;\n]|&&))\s*(?P<command>(?:\\\n|[^;&\n#])*?\bray\s+start\b)")


def missing(config: dict[str, Any]) -> dict[str, str]:
    """The text that each list of start commands lacks. A variable that the user's own commands name is theirs."""
    lacking = {key: " ".join(filter(None, [_variables(config, key), _prepare(config, key)])) for key in START_SETTINGS}
    return {key: text for key, text in lacking.items() if text}


def warnings(file: Path) -> list[str]:
    """What `submit` says of the file."""
    remedy = "`elastic-train init` and then `ray up` add them."
    return [f"{file} lacks the billing safeguards. {remedy}"] if _prepare(cluster_file.load(file), _HEAD) else []


def patched(text: str) -> str:
    """A setting that cannot be put in safely is left out, and `missing` still reports it."""
    config = yaml.load(text, yaml_text.Loader)
    for key in START_SETTINGS:
        if prepare := _prepare(config, key):
            text = _before_ray_start(text, key, prepare)
        if variables := _variables(config, key):
            for index in _ray_starts(text, key):
                text = _insert(text, key, index, 0, variables)
    return text


def with_autostop(text: str, time: str) -> str:
    """Sets, changes or removes the time. Returns the text unchanged if it cannot."""
    ours = re.escape(AUTOSTOP_MODULE)
    if time != NEVER and layout.autostop(yaml.load(text, yaml_text.Loader)):
        result = re.sub(rf"(-m\s+{ours}\s+)[\w.]+", rf"\g<1>{time}", text)
    elif time != NEVER:
        result = _before_ray_start(text, _HEAD, autostop_command(time))
    else:
        command = rf"~/venv/bin/python\s+-m\s+{ours}\s+[\w.]+;"
        result = re.sub(rf"\({command}\s+true\)\s+&&\s+|{command}\s+", "", text)
    with contextlib.suppress(yaml.YAMLError):
        if (layout.autostop(yaml.load(result, yaml_text.Loader)) or NEVER) == time:
            return result
    return text


def _ray_starts(text: str, key: str) -> dict[int, re.Match[str]]:
    commands = yaml.load(text, yaml_text.Loader).get(key)
    numbered = enumerate(commands if isinstance(commands, list) else [])
    return {n: start for n, command in numbered if isinstance(command, str) and (start := _RAY_START.search(command))}


def _before_ray_start(text: str, key: str, words: str) -> str:
    for index, start in _ray_starts(text, key).items():
        chained = start["operator"] == "&&"
        text = _insert(text, key, index, start.start("command"), f"({words} true) &&" if chained else words)
    return text


def _variables(config: dict[str, Any], key: str) -> str:
    named = repr([config.get(commands) for commands in (*_SETUP, key)])
    return " ".join(setting for name, setting in START_SETTINGS[key].items() if name not in named)


def _prepare(config: dict[str, Any], key: str) -> str:
    return PREPARE if key == _HEAD and PREPARE_MODULE not in repr(config.get(key)) else ""


def _insert(text: str, key: str, index: int, position: int, words: str) -> str:
    """Puts words into a command. Quotes and folds move the position in the text, so each likely place is tried."""
    expected = yaml.load(text, yaml_text.Loader)
    before, after = expected[key][index][:position], expected[key][index][position:]
    expected[key] = [*expected[key][:index], f"{before}{words} {after}", *expected[key][index + 1 :]]
    document = yaml.compose(text, yaml_text.Loader)
    assert document
    for commands in (node for name, node in document.value if name.value == key):
        command = commands.value[index]
        for place in range(command.start_mark.index, command.end_mark.index):
            if text.startswith(after.split()[0][:4], place):
                with contextlib.suppress(yaml.YAMLError):
                    if yaml.load(result := f"{text[:place]}{words} {text[place:]}", yaml_text.Loader) == expected:
                        return result
    return text
