"""Reads the options that choose which checkpoints stay, and which one a run begins from."""

from __future__ import annotations

import re
from collections.abc import Iterable

from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.spec import Start, StepChoice, is_name


def _number(given: object) -> int | None:
    """People copy steps from logs and papers, as in 10,000, 10_000 and 10k."""
    match = re.fullmatch(r"(\d{1,12}|\d{1,3}(?:[,_]\d{3}){1,3})(k?)", str(given).strip().lower(), re.ASCII)
    return int(re.sub("[,_]", "", match[1])) * (1000 if match[2] else 1) if match else None


def count(option: str, given: str | int, unit: str) -> int:
    if not (number := _number(given)):
        raise ElasticError(f"{option} takes a whole number of {unit}, from 1 up, not {str(given)!r}.")
    return number


def keep_every(given: str | int | None) -> int | None:
    return None if str(given).strip().lower() == "none" else count("--keep-every", str(given), "steps")


def _choice(given: object) -> StepChoice | None:
    text = str(given).strip().lower()
    return text if re.fullmatch(r"best|(0|[1-9]\d*)-run\d+", text, re.ASCII) else _number(text)


def step(given: str | int | None) -> StepChoice | None:
    if given is not None and _choice(given) is None:
        raise ElasticError(f"--step takes a step's number or best, not {str(given)!r}.")
    return _choice(given)


def start(given: str | None) -> Start | None:
    if given is None:
        return None
    job, at, chosen = (part.strip() for part in str(given).partition("@"))
    if not is_name(job) or (at and _choice(chosen) is None):
        raise ElasticError(
            f"--from takes JOB, JOB@STEP or JOB@best, where JOB names a job in the same --storage, not {given!r}."
        )
    return Start(job=job, step=_choice(chosen))


def skip_data(given: Iterable[str]) -> tuple[tuple[int, int], ...] | None:
    """None leaves the job's ranges as they are, and () clears them."""
    ranges = []
    for text in (texts := list(given)):
        if text.strip().lower() == "none" and len(texts) == 1:
            return ()
        first, _, last = text.partition(":")
        if (start := _number(first)) is None or (end := _number(last)) is None or start >= end:
            raise ElasticError(
                "--skip-data takes FROM:TO or none. For example, 120:140 skips the 20 steps that lie between the "
                f"checkpoints at steps 120 and 140. It was given {text!r}."
            )
        ranges.append((start, end))
    return tuple(ranges) or None
