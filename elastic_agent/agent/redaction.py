"""Replaces --env values and the contents of secret files in an agent's messages, to keep them out of the log."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from elastic_agent.filesync.inventory import Inventory
from elastic_agent.protocol import messages as m

_TEXTS = {
    m.Exited: "detail",
    m.Failing: "traceback",
    m.Refused: "reason",
    m.Warn: "text",
    m.Stacks: "text",
    m.StorageFailed: "reason",
    m.DataFailed: "reason",
    m.Installing: "doing",
    m.InstallFailed: "reason",
}
_SECRET_NAME = re.compile(r"(?i)pass|pwd|secret|credential|(?<![a-z])(pin|auth|otp|pw)(?![a-z])|(key|token)(?![a-z])")
_SWITCH = re.compile(r"(?i).{0,2}|true|false|yes|off|none|null")
# These values are not hidden, since any log is full of them: small, round and fractional numbers, and usual modes.
_SETTING = re.compile(
    r"(?i).{0,3}|\d{1,4}00|-?\d*\.\d+|[\d.]+e-?\d+|\d(,\d)+|(cuda|eth|b?fp?|float|bfloat|int):?\d*|auto|debug|info|"
    r"warn(ing)?|error|detail|train|test|eval|valid|online|offline|disabled|default|local|main"
)
_ASSIGNMENT = re.compile(
    r"""([\w.-]+)["']?[ \t]*(?:=|:(?=[\s"']))[ \t]*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s{\[].*))"""
)
_IN_A_URL = re.compile(r"://[^/:@\s]*:([^@\s]+)@")
_CONFIGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".py", ".sh")
_LARGEST_FILE = 2**16


class Secrets:
    def __init__(self, env: Mapping[str, str], working_dir: Path = Path()) -> None:
        # Each line of a value is hidden separately, also in the escaped forms that repr() and JSON give it.
        self._names = {
            form: name
            for name, value in (*_values_in_files(working_dir), *env.items())
            for line in (*value.splitlines(), *_IN_A_URL.findall(value))
            if not (_SWITCH if _SECRET_NAME.search(name) else _SETTING).fullmatch(part := line.strip())
            for form in (part, repr(part)[1:-1], json.dumps(part)[1:-1])
        }
        self._pattern = re.compile("|".join(map(_regex, sorted(self._names, key=len, reverse=True))) or r"(?!)")

    def hide(self, message: m.Message) -> m.Message:
        if isinstance(message, m.Output):
            return message.model_copy(update={"lines": tuple(map(self._hide, message.lines))})
        if field := _TEXTS.get(type(message)):
            return message.model_copy(update={field: self._hide(getattr(message, field))})
        return message

    def _hide(self, text: str) -> str:
        return self._pattern.sub(lambda match: f"${self._names[match[0]]}", text)


def _regex(value: str) -> str:
    """Matches a short number or word only on its own, since inside a longer one it gives nothing away."""
    if len(value) < 8 and value.isdigit():
        return rf"(?<!\d)(?<!\d\.){value}(?!\.?\d)"
    if len(value) < 8 and value.isalpha():
        return rf"(?<![A-Za-z]){value}(?![A-Za-z])"
    return re.escape(value)


def _values_in_files(folder: Path) -> Iterator[tuple[str, str]]:
    """Yields every value in a secret file, and those with a name such as `password` in other private files."""
    inventory = Inventory.read(folder) or Inventory()
    for name in inventory.private:
        file, secret = folder / name, name in inventory.secret
        if not (secret or file.suffix in _CONFIGS) or not file.is_file() or file.stat().st_size > _LARGEST_FILE:
            continue
        text = file.read_text("utf-8-sig", "replace").replace("\0", "")
        for password in _IN_A_URL.findall(text):  # These come first, so that a variable's name wins.
            yield "password", password
        for key, double, single, bare in _ASSIGNMENT.findall(text):
            if secret or _SECRET_NAME.search(key):
                yield key, double or single or re.sub(r"\s+#.*", "", bare)
                yield key, double.replace("\\n", "\n").replace('\\"', '"')
        if secret:  # Keys, bare tokens, .netrc and tables have no assignments.
            lines = [line for line in text.splitlines() if not line.lstrip().startswith(("#", "["))]
            bare_text = "\n".join(line for line in lines if not _ASSIGNMENT.search(line))
            for word in re.findall(r"(?<=password )\S+|^\S+$|[^\s,:\"']{16,}", bare_text, re.MULTILINE):
                yield file.name, word
