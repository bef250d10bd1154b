"""Decides which of the working folder's files are sent, and which of those may be stored.

What git ignores, what is named like a secret and what lies behind a link to outside is private: it goes to the
cluster if it fits, and never to storage.
"""

from __future__ import annotations

import os
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from elastic_agent.filesync import gitignore
from elastic_agent.filesync.gitignore import GitIgnore
from elastic_agent.filesync.inventory import INVENTORY_FILE, Inventory, LeftOut
from elastic_agent.filesync.patterns import Patterns, is_secret
from elastic_agent.filesync.revision import Fingerprints
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.packages import LOGIN
from elastic_agent.storage import file_checksum

MOST_BYTES = 250 * 2**20
MOST_FILES = 50_000
# Ray's dashboard takes 100 MB once compressed. Private files may be unused, so they must never be what exceeds that.
_ROOM_FOR_ALL, _LEAST_PRIVATE_ROOM = 90 * 2**20, 2 * 2**20
_TOOLS = {
    *(".git", ".hg", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".ipynb_checkpoints", ".tox"),
    *(".idea", ".vscode", ".DS_Store", "node_modules", INVENTORY_FILE),
}
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\r|\\n)+[\w+/:, -]{20}")
_LARGEST_SECRET = 2**16
_SECRET_KEYS = "(env|notify)"


@dataclass(frozen=True)
class Selection:
    folder: Path
    files: dict[str, Path]  # Where each file that is sent lies on this machine.
    inventory: Inventory

    def summary(self) -> str:
        private, left = self.inventory.private, self.inventory.left_out
        size = sum(file.stat().st_size for file in self.files.values())
        text = f"Sending {len(self.files):,} file{'s' * (len(self.files) != 1)} ({max(size / 2**20, 0.1):.1f} MB)."
        if private:
            text += f" To the workers only, and never to storage: {abridged(grouped(private, self.inventory))}."
        for reason in dict.fromkeys(entry.reason for entry in left.values()):
            text += f" Left out as {reason}: {abridged(name for name in left if left[name].reason == reason)}."
        return text


def abridged(names: Iterable[str], most: int = 6) -> str:
    listed = sorted(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def grouped(private: Iterable[str], inventory: Inventory) -> set[str]:
    """Shortens a list of private files by naming each folder that has several of them and no public one."""
    mixed = {parent for name in inventory.public for parent in _parents(name)}
    groups: dict[str, list[str]] = {}
    for name in private:
        groups.setdefault(next((f"{up}/" for up in _parents(name) if up not in mixed), name), []).append(name)
    return {group if names[1:] else names[0] for group, names in groups.items()}


@dataclass
class _Tree:
    """Files that are sent together or not at all. Half of a dataset would pass for all of it."""

    sizes: dict[str, int] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)
    readable: bool = True

    @property
    def size(self) -> int:
        """The size in a zip archive, which also holds each name twice."""
        return sum(self.sizes.values()) + sum(100 + 2 * len(name) for name in (*self.sizes, *self.folders))


def select(
    root: Path,
    script: Path | None = None,
    *,
    exclude: Sequence[str] = (),
    without: Sequence[str] = (),
    storage: str | None = None,
    env: Mapping[str, str] | None = None,
    webhook: str | None = None,
    job_file: Path | None = None,
) -> Selection:
    """Chooses the files to send. The script itself is sent and stored, whatever the rules say of it."""
    if script and _spells_out(script, webhook):
        raise ElasticError(
            f"{script} spells out the --notify URL, which is a secret, and the script is always stored. "
            "Take the URL out of it. If the script needs it, pass it with --env and read it from os.environ."
        )
    survey = _Survey(root, Patterns(exclude), Patterns(without), storage, webhook)
    survey.walk("", gitignore.inherited(root))
    public, private = survey.public, survey.private
    if job_file and _has_keys(job_file, _SECRET_KEYS):  # Its secrets are sent as --env and --notify instead.
        for tree in (public, *private.values()):
            tree.sizes.pop(os.path.relpath(job_file.resolve(), root.resolve()), None)
    if script:
        public.sizes[main := script.relative_to(root).as_posix()] = script.stat().st_size
        for tree in private.values():
            tree.sizes.pop(main, None)
    for name in survey.links_to_private_files():
        if root / name != script:
            private[name] = _Tree({name: public.sizes.pop(name)})
    room, slots = max(_ROOM_FOR_ALL - public.size, _LEAST_PRIVATE_ROOM), MOST_FILES - len(public.sizes)
    fingerprints = Fingerprints()
    sent, folders, left = list[str](), public.folders, dict[str, LeftOut]()
    for name, tree in sorted(private.items(), key=lambda item: item[1].size):
        if tree.readable and not tree.unlisted and tree.size <= room and len(tree.sizes) <= slots:
            room, slots = room - tree.size, slots - len(tree.sizes)
            sent += tree.sizes
            folders += tree.folders
            continue
        reason = "too large" if tree.readable else "unreadable"
        left[name] = LeftOut(reason=reason, contents=(*tree.folders, *tree.sizes), unlisted=tuple(tree.unlisted))
        if name in tree.folders and (root / name).is_symlink():  # Scripts expect a linked folder to exist.
            folders.append(name)
    inventory = Inventory(
        origin=str(root),
        folders=tuple(sorted(folders)),
        public={name: file_checksum(root / name) for name in public.sizes},
        private={name: fingerprints.of_file(name, root / name) for name in sent},
        secret=tuple(name for name in sent if _holds_secret(root, name)),
        left_out=left,
        env=fingerprints.of_env(env or {}),
        key_id=fingerprints.key_id if sent or env else "",
    )
    return Selection(root, {name: root / name for name in sorted([*public.sizes, *sent])}, inventory)


class _Survey:
    def __init__(
        self, root: Path, exclude: Patterns, without: Patterns, storage: str | None, webhook: str | None
    ) -> None:
        self._root, self._real_root, self._unwanted = root, root.resolve(), (exclude, without)
        self._storage = os.path.realpath(os.path.expanduser(storage)) if storage else None
        self._webhook = webhook
        self._size = 0
        self.public = _Tree()
        self.private: dict[str, _Tree] = {}

    def walk(self, folder: str, rules: list[GitIgnore]) -> None:
        rules = rules + gitignore.rules_in(self._root / folder)
        for name, path, is_dir in self._children(folder):
            outside = path.is_symlink() and not path.resolve().is_relative_to(self._real_root)
            secret = not is_dir and (_holds_secret(self._root, name) or _has_keys(path, "script", _SECRET_KEYS))
            private = outside or secret or gitignore.ignored(path, rules)
            # The notebook or shell script that submits the job may spell out its --notify URL.
            if private or (not is_dir and (_spells_out(path, self._webhook) or _holds_index_login(path))):
                self.private[name] = self._measure(name, is_dir)
            elif not _can_send(name, path):
                raise ElasticError(f"{path} cannot be read, or its name cannot be sent. Leave it out with --exclude.")
            elif is_dir:
                self.public.folders.append(name)
                self.walk(name, rules)
            else:
                self._add_public(name, path.stat().st_size)

    def links_to_private_files(self) -> list[str]:
        real = {name: os.path.relpath((self._root / name).resolve(), self._real_root) for name in self.public.sizes}
        return [name for name, target in real.items() if target not in self.public.sizes]

    def _add_public(self, name: str, size: int) -> None:
        sizes = self.public.sizes
        sizes[name], self._size = size, self._size + size
        if self._size <= MOST_BYTES and len(sizes) <= MOST_FILES:
            return
        heavy, shares = self._size > MOST_BYTES, Counter[str]()
        for each, weight in sizes.items():
            shares[each.partition("/")[0]] += weight if heavy else 1
        limit = f"{MOST_BYTES // 2**20} MB" if heavy else f"{MOST_FILES:,} files"
        raise ElasticError(
            f"{self._root} is too large to send: the limit is {limit}, and {shares.most_common(1)[0][0]} takes the "
            "most. List data in .gitignore, or give a smaller --working-dir."
        )

    def _measure(self, top: str, is_dir: bool) -> _Tree:
        """Lists the upper levels first, and stops where a folder has more entries than could be sent."""
        tree, waiting = _Tree(), deque[str]()
        found: Iterable[tuple[str, Path, bool]] = [(top, self._root / top, is_dir)]
        folder = top
        while True:
            for name, path, is_dir in found:
                if len(tree.sizes) + len(tree.folders) > MOST_FILES:
                    tree.unlisted += [folder, *waiting]
                    return tree
                tree.readable &= (readable := _can_send(name, path))
                if is_dir:
                    tree.folders.append(name)
                    (waiting if readable else tree.unlisted).append(name)
                else:
                    tree.sizes[name] = path.stat().st_size
            if not waiting:
                return tree
            found = self._children(folder := waiting.popleft())

    def _children(self, folder: str) -> Iterator[tuple[str, Path, bool]]:
        for child in sorted(set(os.listdir(self._root / folder)) - _TOOLS):
            path = self._root / (name := f"{folder}/{child}" if folder else child)
            is_dir = os.path.isdir(path)
            if any(patterns.matches(name, is_dir) for patterns in self._unwanted):
                continue
            if self._is_of_use(path) if is_dir else os.path.isfile(path):
                yield name, path, is_dir

    def _is_of_use(self, folder: Path) -> bool:
        """A Python environment is of no use on another machine, and a link may lead in a circle."""
        if os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta"):
            return False
        above = (parent.resolve() for parent in folder.parents if parent.is_relative_to(self._root))
        return folder.resolve() not in above and os.path.realpath(folder) != self._storage


def _can_send(name: str, path: Path) -> bool:
    """Ray drops names with a backslash, and a zip file takes none that is not UTF-8."""
    return os.access(path, os.R_OK) and not re.search(r"[\\\ud800-\udfff]", name)


def _holds_secret(root: Path, name: str) -> bool:
    return is_secret(name) or bool(_PRIVATE_KEY.search(_if_small(root / name)))


def _holds_index_login(file: Path) -> bool:
    """Tells whether a file that names packages has a URL with a password or a token. Any text file may be one."""
    if file.suffix not in (".txt", ".in", ".pip", ".toml", ".lock") and file.name != "pip.conf":
        return False
    named = re.search(r"(?i)requirements|constraints|\.(toml|lock|conf)$", "/".join(file.parts[-2:]))
    text = _if_small(file, MOST_BYTES if named else _LARGEST_SECRET).replace(b"\0", b"").decode(errors="replace")
    return bool(LOGIN.search(text) and (named or re.search(r"(?m)^\s*-[-ife]|git\+http|\w\s*@\s*http", text)))


def _has_keys(file: Path, *keys: str) -> bool:
    """Tells whether a YAML file has a top-level key for each of these patterns, as a job file with secrets does."""
    text = _if_small(file).replace(b"\0", b"") if file.suffix.lower() in (".yaml", ".yml") else b""
    return all(re.search(rb"(?im)^[\x80-\xff-]*%s\s*:" % key.encode(), text) for key in keys)


def _spells_out(file: Path, webhook: str | None) -> bool:
    """A file that is too large to be searched is also too large to be stored."""
    return os.fsencode(webhook) in _if_small(file, MOST_BYTES) if webhook else False


def _if_small(file: Path, most: int = _LARGEST_SECRET) -> bytes:
    return file.read_bytes() if os.access(file, os.R_OK) and file.stat().st_size <= most else b""


def _parents(name: str) -> list[str]:
    """Returns the folders above the name, outermost first."""
    return [name[: slash.start()] for slash in re.finditer("/", name)]
