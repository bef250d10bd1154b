"""YAML that people write: its parser, and what to tell them when it fails."""

from __future__ import annotations

import re
from collections import Counter
from typing import cast

import yaml

# Unlike the parser in Python, libyaml allows tabs wherever YAML does, such as after a colon.
Loader = yaml.CSafeLoader
_MOST_CHARACTERS, _DEEPEST = 2**21, 50
# What typing and pasting leave behind. The parser's own words for these help nobody, and may name another line.
_SLIPS = {
    r"^ *\t\s*[^\s#]": "it is indented with a tab, and YAML takes only spaces",
    r"^[^#]*:\xa0|^[ -]*\xa0": "it has a no-break space, as text copied from a web page does",
    r"^\s*```": "a code fence was copied along",
}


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


def explain(error: Exception, text: str) -> str:
    """The end of a sentence that begins with the file's name. It quotes no line, since one may hold a secret."""
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return "is not valid YAML"
    for number, line in enumerate(text.splitlines()[: error.problem_mark.line + 1], 1):
        if slip := next((slip for pattern, slip in _SLIPS.items() if re.search(pattern, line)), None):
            return f"is not valid YAML at line {number}: {slip}"
    if error.context_mark and error.context in ("while scanning a simple key", "while scanning a quoted scalar"):
        cause = "a key needs a colon and a space after it" if "key" in error.context else error.problem
        return f"is not valid YAML at line {error.context_mark.line + 1}: {cause}"
    return f"is not valid YAML at line {error.problem_mark.line + 1}: {error.problem}"
