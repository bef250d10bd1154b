"""Parses YAML that people write, and tells them at which line it is wrong."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import cast

import yaml

# Unlike the parser in Python, libyaml allows tabs wherever YAML does, such as after a colon.
Loader = yaml.CSafeLoader
_MOST_CHARACTERS, _DEEPEST = 2**21, 50


def check_size(text: str | bytes) -> None:
    """A few lines of aliases can stand for billions of values, and deep nesting overflows the parser's stack."""
    sizes, total, opened = Counter[str | None](), 0, list[tuple[str | None, int]]()
    for event in yaml.parse(text, Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value)
        total += 1 + (sizes[event.anchor] if isinstance(event, yaml.AliasEvent | yaml.ScalarEvent) else 0)
        if total > _MOST_CHARACTERS or len(opened) > _DEEPEST:
            problem = "its aliases expand to too much text" if total > _MOST_CHARACTERS else "it is nested too deeply"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=cast(yaml.Mark, event.start_mark))


def explain(error: Exception, text: str | bytes) -> str:
    """The end of a sentence that begins with the file's name. It quotes no line, since one may hold a secret."""
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return "is not valid YAML"
    if error.context_mark and error.context in ("while scanning a simple key", "while scanning a quoted scalar"):
        cause = "a key needs a colon and a space after it" if "key" in error.context else error.problem
        return f"is not valid YAML at line {error.context_mark.line + 1}: {cause}"
    first = last = error.problem_mark.line + 1
    if error.context == "while scanning for the next token":
        return f"is not valid YAML at line {last}: it has a character that is not allowed there, such as a tab or ```"
    if str(error.problem).startswith("mapping values"):  # A key whose colon lacks its space runs on to the next key.
        with contextlib.suppress(yaml.YAMLError):
            for event in yaml.parse(text, Loader):
                first = cast(yaml.Mark, event.start_mark).line + 1
    return f"is not valid YAML at {f'lines {first} to {last}' if first < last else f'line {last}'}: {error.problem}"
