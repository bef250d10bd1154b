"""Picks files by name: gitignore-style patterns, and the names under which secrets are kept.

It uses neither pathspec nor dulwich: both let `data/**` match `data` itself, hiding what a later `!` keeps.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

_DATA = r"(\.(json|ya?ml|toml|ini|cfg|conf|csv|txt|properties))?"
_SECRET_NAME = re.compile(
    "|".join(
        (
            r"\.env([._-].*)?|.*\.env|\.envrc|.*\.env\.(local|dev|development|prod|production|staging|test|bak)",
            r".*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|secrets?|token)",
            r"id_(rsa|dsa|ecdsa|ed25519)([_-][\w-]*)?",
            r"[._]netrc|\.(pypirc|npmrc|pgpass|s3cfg|boto|htpasswd|dockercfg|databrickscfg|comet\.config)",
            r"kaggle\.json|rclone\.conf|kubeconfig|rootkey\.csv|.*accesskeys\.csv",
            r"(client[_-]secret|service[_-]?account).*\.json|.*[._-]service[_-]?account([_-]key)?\.json",
            rf"(.*[._-])?(credentials?|creds|secrets?)([._-](local|dev|prod))?{_DATA}",
            rf"(.*[._-])?(api|access|auth|secret|private|hf|huggingface|wandb|openai|github)[._-]?(key|token)s?{_DATA}",
            r"\.?(token|password)(\.txt|\.json)?",
        )
    ),
    re.DOTALL,
)
_TEMPLATE = re.compile(r"(^|[._-])(example|sample|template|dist)(\.\w+)?$|\.(py|pub)$")
_SECRET_FOLDERS = frozenset((".ssh", ".aws", ".azure", ".gnupg", ".kube", ".secrets", "secrets"))
_TOKEN = re.compile(r"\\.|\*+|\?|\[[!^]?\]?[^\]]*\]|.", re.DOTALL)


def is_secret(relative_posix_path: str) -> bool:
    """Tells whether a file is named as .env files, private keys and credentials are."""
    *folders, name = relative_posix_path.lower().split("/")
    return bool(_SECRET_NAME.fullmatch(name) or not _SECRET_FOLDERS.isdisjoint(folders)) and not _TEMPLATE.search(name)


class Patterns:
    """The lines of a .gitignore file, or the values of --exclude. Paths start at the folder that they apply to."""

    def __init__(self, patterns: Sequence[str]) -> None:
        # The last pattern that matches wins, so it comes first among the alternatives.
        lines = [re.sub(r"(?<!\\) +$", "", line) for line in reversed(patterns) if line.strip() and line[0] != "#"]
        self._negated = [line.startswith("!") for line in lines]
        self._folders = _either([_regex(line) for line in lines])
        self._files = _either(["(?!)" if line.endswith("/") else _regex(line) for line in lines])
        self._matches_folder = functools.lru_cache(maxsize=4096)(functools.partial(self.matches, is_dir=True))

    def matches(self, relative_posix_path: str, is_dir: bool) -> bool:
        """As in git, whatever is in a folder that matches does too."""
        if not self._negated:
            return False
        parent = relative_posix_path.rpartition("/")[0]
        return bool((parent and self._matches_folder(parent)) or self.verdict(relative_posix_path, is_dir))

    def verdict(self, relative_posix_path: str, is_dir: bool) -> bool | None:
        """Matches this path alone, without its parent folders. Returns None if no pattern matches it."""
        match = (self._folders if is_dir else self._files).fullmatch(relative_posix_path)
        return not self._negated[match.lastindex - 1] if match and match.lastindex else None


def _either(regexes: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(f"({regex})" for regex in regexes), re.DOTALL)


def _regex(line: str) -> str:
    pattern = line.removeprefix("!").removesuffix("/")
    *folders, name = (pattern.removeprefix("/") if "/" in pattern else f"**/{pattern}").split("/")
    start = "".join("(?:.*/)?" if folder == "**" else f"{_glob(folder)}/" for folder in folders)
    return start + (".+" if name == "**" else _glob(name))


def _glob(name: str) -> str:
    return "".join(map(_token, _TOKEN.findall(name)))


def _token(text: str) -> str:
    if text[0] in "*?":
        return "[^/]" + "*" * (text[0] == "*")
    if text[0] != "[" or len(text) < 3:
        return re.escape(text[-1] if text[0] == "\\" else text)
    negated = text[1] in "!^"
    ranges = re.findall(r"\\?(.)(?:-\\?(.))?", text[1 + negated : -1], re.DOTALL)
    members = "".join(f"{re.escape(low)}-{re.escape(max(low, high))}" for low, high in ranges)
    return f"[^/{members}]" if negated else f"[{members}]"
