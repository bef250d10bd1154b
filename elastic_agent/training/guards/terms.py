"""Records a job's terms: its arguments, code and constants. A finished job cannot be resubmitted with others."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from typing import Any

from elastic_agent.training.guards.plain import is_clock
from elastic_agent.training.guards.source import SourceCode
from elastic_agent.training.variables import Place

_MOST = 500
# Numbers with names like these differ from one process to the next.
_OF_THE_PROCESS = re.compile(r"rank|world|pid|port|time|start|gpu|cpu|worker", re.IGNORECASE)


def terms_of(args: Sequence[str], source: SourceCode, found: list[tuple[Place, Any]]) -> dict[str, Any]:
    """Collects the arguments, a checksum of a step's code, the numbers it reads, and options such as dropout."""
    read, numbers = source.constants(), dict[str, str]()
    for place, value in found:
        if type(value) in (int, float) and len(numbers) < _MOST and not is_clock(value):
            word = place.last_word
            counts = (place.in_module and type(value) is float) or (word in read and not word.isdigit())
            if counts and not _OF_THE_PROCESS.search(word):
                numbers[place.name] = repr(value)
    return {"args": list(args), "code": source.checksum(), "numbers": numbers}


def changed_terms(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changes = [
        f"{name} is {value}, not {before}"
        for name, value in new["numbers"].items()
        if (before := old.get("numbers", {}).get(name, value)) != value
    ][:3]
    if _options(old.get("args", new["args"])) != _options(new["args"]):
        changes.append(f"the arguments are `{shlex.join(new['args'])}`, not `{shlex.join(old['args'])}`")
    if old.get("code", new["code"]) != new["code"]:
        changes.append("the code that a step runs has changed")
    return changes


def _options(args: Sequence[str]) -> list[str]:
    """Normalizes arguments, so that neither the order of options nor `--a=1` against `--a 1` makes a difference."""
    return sorted(" ".join(["", *args]).replace("=", " ").split(" --"))
