"""Adds the start settings of this release to a cluster file that the user has edited, and changes nothing else."""

from __future__ import annotations

import copy
import re
from typing import Any

import yaml

from elastic_agent.aws.template import START_SETTINGS
from elastic_agent.client import yaml_text

_SETUP = ("initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands")


def missing(config: dict[str, Any]) -> dict[str, str]:
    """The text that each list of start commands lacks. A variable that the user's own commands name is theirs."""
    setup = repr([config.get(key) for key in _SETUP])
    lacking = {
        key: " ".join(setting for name, setting in settings.items() if name not in setup + repr(config.get(key)))
        for key, settings in START_SETTINGS.items()
    }
    return {key: text for key, text in lacking.items() if text}


def patched(text: str) -> str:
    """Returns the text unchanged if it lacks nothing, or if it is written so that the settings cannot be put in."""
    config = yaml.load(text, yaml_text.Loader)
    lacking, expected, lines = missing(config), copy.deepcopy(config), text.split("\n")
    document = yaml.compose(text, yaml_text.Loader)
    assert document
    # The edits go from the end of the file to its start, so that none moves the place of the next.
    for key, commands in reversed(document.value):
        if key.value not in lacking or not isinstance(commands, yaml.SequenceNode):
            continue
        for index, command in reversed(list(enumerate(commands.value))):
            if isinstance(command, yaml.ScalarNode) and re.search(r"\bray\s+start\b", command.value):
                expected[key.value][index] = f"{lacking[key.value]} {command.value}"
                line, column = _first_character(command, lines)
                lines[line] = f"{lines[line][:column]}{lacking[key.value]} {lines[line][column:]}"
    try:
        return result if yaml.load(result := "\n".join(lines), yaml_text.Loader) == expected else text
    except yaml.YAMLError:
        return text


def _first_character(scalar: yaml.ScalarNode, lines: list[str]) -> tuple[int, int]:
    line, column = scalar.start_mark.line, scalar.start_mark.column
    if scalar.style in ("|", ">"):
        return line + 1, len(lines[line + 1]) - len(lines[line + 1].lstrip())
    return line, column + (scalar.style in ("'", '"'))
