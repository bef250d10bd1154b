"""Reads a job file. Each value stays the text that was typed, since YAML would read 2:8 as 128 and no as False."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import yaml

from elastic_agent.client import yaml_text
from elastic_agent.protocol.errors import ElasticError

MOST_BYTES = 2**20
_TRUTH = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


@dataclass(frozen=True)
class Entry:
    file: Path
    key: str
    line: int
    node: yaml.Node

    def error(self, problem: str) -> ElasticError:
        return ElasticError(f"{self.file}, line {self.line}: {problem}")

    def text(self, folded: bool = False) -> str:
        node = self.node
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(f"{self.key} takes one value. Put it in quotes if it has a colon or brackets.")
        swallowed = not (node.value or node.style) and node.end_mark.index > node.start_mark.index
        if swallowed or not node.tag.startswith("tag:yaml.org,2002:"):
            raise self.error(f"{self.key} begins with ! or &, which mean something to YAML. Put the value in quotes.")
        if not (folded or node.style) and node.end_mark.line > node.start_mark.line:
            raise self.error(
                f"{self.key} runs on into the next line. Write `key: value` with a space, or begin list items with -."
            )
        if "\0" in node.value:
            raise self.error(f"{self.key} holds a null character. Use single quotes around a backslash.")
        return str(node.value)

    def truth(self) -> bool:
        if (truth := _TRUTH.get(self.text().strip().lower())) is None:
            raise self.error(f"{self.key} takes true or false, not {self.text()!r}.")
        return truth

    def texts(self) -> list[str]:
        nodes = self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]
        return [Entry(self.file, f"each item of {self.key}", _line(node), node).text() for node in nodes]

    def words(self) -> list[str]:
        """Reads a list, or one line that is split into words as a shell would split it."""
        if isinstance(self.node, yaml.MappingNode):
            raise self.error(f"{self.key} takes a list or a line, such as `{self.key}: --lr 1e-3`.")
        if isinstance(self.node, yaml.SequenceNode):
            return self.texts()
        if "\\" in (line := self.text(folded=True)):
            raise self.error(f"{self.key} has a backslash, which splitting would drop. Use /, or write a list.")
        try:
            return shlex.split(line.replace("\xa0", " "))
        except ValueError as error:
            raise self.error(f"{self.key} cannot be split into words ({error}). Write it as a list.") from None

    def settings(self) -> list[str]:
        """Reads a list, or a mapping whose items become NAME=VALUE. `A=1 B=2` is refused, or A would get it all."""
        if isinstance(self.node, yaml.ScalarNode) and re.search(r"\s\w+=", self.text(folded=True)):
            raise self.error(f"{self.key} seems to hold several settings. Give each a line, as `NAME: VALUE`.")
        if not isinstance(self.node, yaml.MappingNode):
            return self.texts()
        return [f"{name}={entry.text()}" for name, entry in _entries(self.file, self.node, str.strip).items()]


def read(file: Path, keys: Collection[str]) -> dict[str, Entry]:
    """A key with no value counts as left out."""
    entries = _entries(file, _compose(file), lambda key: re.sub(r"[\s_]", "-", key.strip().lstrip("-")).lower())
    for key, entry in entries.items():
        if key not in keys:
            longer = [known for known in keys if key and key in known]
            close = " or ".join(dict.fromkeys(longer[:1] + difflib.get_close_matches(key, keys, 1)))
            hint = f"Did you mean {close}?" if close else f"The keys are {', '.join(keys)}."
            raise entry.error(f"there is no key {entry.key!r}. {hint}")
    return {key: entry for key, entry in entries.items() if not entry.node.tag.endswith(":null")}


def _compose(file: Path) -> yaml.MappingNode:
    try:
        with file.open("rb") as stream:
            data = stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise ElasticError(f"Cannot read the job file {file}: {error.strerror}. Check its path.") from None
    if len(data) > MOST_BYTES:
        raise ElasticError(f"{file} is over {MOST_BYTES // 2**20} MB, too large for a job file. Check its path.")
    try:
        yaml_text.check_size(data)
        documents = [node for node in yaml.compose_all(data, yaml_text.Loader) if not node.tag.endswith(":null")]
    except yaml.reader.ReaderError:
        raise ElasticError(f"The job file {file} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise ElasticError(f"The job file {file} {yaml_text.explain(error, data)}. Correct it.") from None
    if len(documents) > 1:
        raise ElasticError(f"{file}, line {_line(documents[1])}: a second document begins. Remove the --- above it.")
    if not documents or not isinstance(documents[0], yaml.MappingNode):
        raise ElasticError(f"The job file {file} holds no settings. Write lines such as `script: train.py`.")
    return documents[0]


def _entries(file: Path, mapping: yaml.MappingNode, spelling: Callable[[str], str]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for key, value in mapping.value:
        entry = Entry(file, Entry(file, "a key", _line(key), key).text(), _line(key), value)
        if (first := entries.setdefault(spelling(entry.key), entry)) is not entry:
            raise entry.error(f"{entry.key} is also given at line {first.line}. Keep one.")
    return entries


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
