"""Adds the start settings of this release to a cluster file that the user has edited, and changes nothing else."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import yaml

from elastic_agent.aws.template import PREPARE, PREPARE_MODULE, START_SETTINGS
from elastic_agent.client import yaml_text

_SETUP = ("initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands")
_HEAD = "head_start_ray_commands"
# The shell command that starts Ray, with any path or variables in front of it, and the operator before that.
_RAY_START = re.compile(r"(?:^|(?P<operator>[;\n]|&&))\s*(?P<command>(?:\\\n|[^;&\n#])*?\bray\s+start\b)")


def missing(config: dict[str, Any]) -> dict[str, str]:
    """The text that each list of start commands lacks. A variable that the user's own commands name is theirs."""
    lacking = {key: " ".join(filter(None, [_variables(config, key), _prepare(config, key)])) for key in START_SETTINGS}
    return {key: text for key, text in lacking.items() if text}


def lacks_safeguards(config: dict[str, Any]) -> bool:
    return PREPARE_MODULE not in repr(config.get(_HEAD))


def patched(text: str) -> str:
    """A setting that cannot be put in safely is left out, and `missing` still reports it."""
    config = yaml.load(text, yaml_text.Loader)
    for key in START_SETTINGS:
        for index, command in enumerate(config[key] if isinstance(config.get(key), list) else []):
            if not (isinstance(command, str) and (start := _RAY_START.search(command))):
                continue
            if prepare := _prepare(config, key):
                chained = start["operator"] == "&&"
                text = _insert(text, key, index, start.start("command"), f"({prepare} true) &&" if chained else prepare)
            if variables := _variables(config, key):
                text = _insert(text, key, index, 0, variables)
    return text


def _variables(config: dict[str, Any], key: str) -> str:
    named = repr([config.get(commands) for commands in (*_SETUP, key)])
    return " ".join(setting for name, setting in START_SETTINGS[key].items() if name not in named)


def _prepare(config: dict[str, Any], key: str) -> str:
    return PREPARE if key == _HEAD and lacks_safeguards(config) else ""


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
