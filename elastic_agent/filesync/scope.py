"""Decides which files on a node belong to the job, and lists them quickly by skipping folders that are unchanged."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import stat
from collections.abc import Collection, Set
from pathlib import Path
from typing import NamedTuple

from elastic_agent.filesync.inotify import FolderWatches
from elastic_agent.filesync.inventory import INVENTORY_FILE, Inventory
from elastic_agent.filesync.patterns import Patterns, is_secret
from elastic_agent.filesync.writes import Writes
from elastic_agent.protocol.file_kinds import named_like_a_save
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.protocol.versions import OUTPUTS, OWN, SAVES
from elastic_agent.storage.locations import on_own_disk

# The name of a file that is still being restored begins with this.
PARTIAL = ".elastic-train-"
_CACHE = re.compile(
    r"__pycache__|\.?((hf|huggingface|torch|triton|inductor|pip|uv|numba|mypy|pytest|ruff|data(sets?)?)[-_])?cache"
    r"|\.(git|nv|triton|ipynb_checkpoints)|torchinductor_.*|(models|datasets)--.*|site-packages",
    re.IGNORECASE,
)
_SETTINGS = re.compile(r"\.(ya?ml|toml|ini|cfg|conf|properties|py|sh)$|(config|settings|local)[^/]*\.json$", re.I)
_CACHE_MARKS = ("CACHEDIR.TAG", "pyvenv.cfg")
_DATASETS = ("data", "dataset", "datasets")

# A file's stamp is its size and the times at which its contents and inode last changed. A link's is its target.
Stamp = tuple[int, int, int] | str
Listing = dict[str, Stamp]
# The stamp of a folder that training has made or emptied. No link can have this target.
FOLDER = "\0"


def in_a_cache(path: str) -> bool:
    return any(map(_CACHE.fullmatch, path.split("/")[:-1]))


def is_inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _Listed(NamedTuple):
    """The entries of one folder, without the contents of its subfolders."""

    folder: str
    since: int | None
    files: Listing
    subfolders: list[str]
    is_empty: bool = False


class Scope:
    """A file's name here is its path from the working folder, or its absolute path if it lies outside."""

    def __init__(self, root: Path, spec: JobSpec, storage: str, inventory: Inventory | None) -> None:
        sync, exclude, inventory = spec.sync_paths, spec.exclude, inventory or Inventory()
        # Private settings files are never stored, even if the script edits them.
        self.secret = {INVENTORY_FILE, *inventory.secret, *filter(_SETTINGS.search, inventory.private)}
        self.root, self._prefix, self._storage = root, f"{root}/", os.path.realpath(storage)
        self._sync = {self.name_of(os.path.realpath(root / os.path.expanduser(path))) for path in sync} - {"."}
        self._data = {self.name_of(os.path.realpath(root / os.path.expanduser(each.folder))) for each in spec.data}
        self._exclude = Patterns(tuple(exclude)) if exclude else None
        self.roots = set(self._sync)  # Extra folders to store, from --sync, an adapter or a link.
        self.datasets: set[str] = set()  # Folders whose files from the set-up a scan has skipped.
        self.withheld: set[str] = set()  # Files that the script wrote, and that are taken for secrets.
        self.saved_in_data: set[str] = set()  # Models that the script saved in a --data folder.
        self._launched = 0
        self._models: set[str] = set()
        self._watches = FolderWatches()
        self._listed: dict[int, _Listed] = {}  # Listings that are still valid, by their inotify watch.
        self._on_own_disk = functools.lru_cache(maxsize=1024)(on_own_disk)

    def name_of(self, path: str) -> str:
        return "." if path == str(self.root) else path.removeprefix(self._prefix)

    def is_synced(self, name: str) -> bool:
        return any(is_inside(name, root) for root in self._sync)

    def shown_as(self, name: str) -> str | None:
        """Returns where a download puts an outside file: under the name of the stored folder that holds it."""
        if not name.startswith("/"):
            return None
        root = max((root for root in self.roots if is_inside(name, root)), key=len, default=os.path.dirname(name))
        return os.path.relpath(name, os.path.dirname(root))

    def is_checkpoint(self, name: str) -> bool:
        return name in self._models or named_like_a_save(self.shown_as(name) or name.removeprefix(OWN))

    def is_data(self, name: str) -> bool:
        return any(is_inside(name, folder) for folder in self._data)

    def is_excluded(self, name: str, is_folder: bool = False) -> bool:
        """Tells whether --exclude matches the name, or it is in a --data folder."""
        if self._data and self.is_data(name):
            return True
        relative = name.removeprefix(f"{OUTPUTS}/").lstrip("/")
        return bool(self._exclude and not is_inside(name, SAVES) and self._exclude.matches(relative, is_folder))

    def scan(self, known: Set[str], writes: Writes, launched: int, trains_since: int | None) -> Listing:
        """Lists the `known` files wherever they are, and any others that are the script's work.

        It leaves out files outside the working folder that are older than `launched`, datasets that are older than
        `trains_since`, and whatever vanishes during the scan.
        """
        self.roots = self._sync | set(map(self.name_of, writes.kept))
        self._models, self._launched = set(map(self.name_of, writes.models)), launched
        self.saved_in_data = set(filter(self.is_data, self._models))
        changed = self._watches.changed()
        self._listed = {} if changed is None else {n: each for n, each in self._listed.items() if n not in changed}
        listing: Listing = {}
        self._walk("", listing, known, 0, trains_since)
        for name, target in list(listing.items()):
            if isinstance(target, str) and target != FOLDER and (folder := self._linked_folder(name, writes, launched)):
                self.roots.add(folder)
        for root in [root for root in self.roots - {"."} if root != self._storage]:
            if self.is_data(root):  # A link may lead there, and it may have millions of files.
                continue
            if root.startswith("/") or in_a_cache(f"{root}/") or not os.path.isdir(self.root / root):
                self._visit(root, listing, known, launched)
        for name in known - listing.keys():
            self._visit(name, listing, known, None)
        for name in self._models_elsewhere(writes) - listing.keys():
            if not in_a_cache(name):
                self._visit(name, listing, known, trains_since)
        return listing

    def distrust_watches(self) -> None:
        """Makes the next scan look at every file."""
        self._listed = {}

    def _visit(self, name: str, listing: Listing, known: Collection[str], since: int | None) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(self.root / name)
            if stat.S_ISDIR(status.st_mode):
                if since is not None:
                    self._walk(name, listing, known, since, since)
            elif name in known or (since is not None and status.st_ctime_ns >= since and self._may_add(name)):
                self._add(name, status, listing)

    def _may_add(self, name: str) -> bool:
        """A file that --sync names is stored even if it is named like a secret."""
        return not (self.is_excluded(name) if name in self._sync else self._left_out(name, False))

    def _walk(
        self, folder: str, listing: Listing, known: Collection[str], since: int | None, trains_since: int | None
    ) -> None:
        """Lists a folder recursively. A new file is listed if it changed at `since` or later, and never with None."""
        # The watch is set before the listing, so that no change falls between the two.
        watch = None if folder.startswith("/") else self._watches.watch(self.root / folder)
        if not (listed := self._listed.get(watch or 0)) or (listed.folder, listed.since) != (folder, since):
            listed = self._list(folder, known, since)
            if watch:
                self._listed[watch] = listed
        listing |= listed.files
        if folder[:1] not in ("", "/") and (
            folder in known or (listed.is_empty and self._made_by_training(folder, trains_since))
        ):
            listing[folder] = FOLDER
        for name in listed.subfolders:
            if not self._left_out(name, True):
                is_dataset = name.lower() in _DATASETS and name not in self.roots
                below = trains_since if is_dataset else 0 if name in self.roots and name[0] != "/" else since
                self._walk(name, listing, known, below, trains_since)

    def _made_by_training(self, folder: str, trains_since: int | None) -> bool:
        """Tells whether to store an empty folder. A restarted script could take a numbered one for a checkpoint."""
        if trains_since is None or folder[-1].isdigit() or is_inside(folder, SAVES):
            return False
        with contextlib.suppress(FileNotFoundError):
            return os.stat(self.root / folder).st_ctime_ns >= max(trains_since, self._launched)
        return False

    def _list(self, folder: str, known: Collection[str], since: int | None) -> _Listed:
        listed, start = _Listed(folder, since, {}, [], is_empty=True), f"{folder}/" if folder else ""
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError))
            stack.callback(os.close, descriptor := os.open(self.root / folder, os.O_RDONLY | os.O_DIRECTORY))
            for entry in stack.enter_context(os.scandir(descriptor)):
                name, listed = start + entry.name, listed._replace(is_empty=False) if listed.is_empty else listed
                if entry.is_dir(follow_symlinks=False):
                    listed.subfolders.append(name)
                    continue
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                if name in known:
                    self._add(name, status, listed.files)
                elif since is None or status.st_ctime_ns < since:
                    self.datasets.update([] if folder.startswith("/") else [folder.partition("/")[0]])
                elif not self._left_out(name, False):
                    self._add(name, status, listed.files)
                elif status.st_ctime_ns >= self._launched and is_secret(name) and not self.is_excluded(name):
                    self.withheld.add(name)
        return listed

    def _add(self, name: str, status: os.stat_result, listing: Listing) -> None:
        if stat.S_ISREG(status.st_mode):
            listing[name] = stamp_of(status)
        elif stat.S_ISLNK(status.st_mode):
            with contextlib.suppress(FileNotFoundError):
                target = os.readlink(path := self.root / name)
                # The working folder has another path on the next node.
                listing[name] = os.path.relpath(target, path.parent) if target.startswith(self._prefix) else target

    def _left_out(self, name: str, is_folder: bool) -> bool:
        base = name.rpartition("/")[2]
        if base.startswith(PARTIAL) or name == self._storage:
            return True
        if not name or is_inside(name, SAVES) or name in (OWN, OUTPUTS):
            return False
        if self.is_excluded(name, is_folder):
            return True
        if not is_folder:
            return name in self.secret or is_secret(name.lstrip("/"))
        is_cache = _CACHE.fullmatch(base) or any(os.path.exists(self.root / name / mark) for mark in _CACHE_MARKS)
        return bool(is_cache) and name not in self.roots

    def _linked_folder(self, link: str, writes: Writes, launched: int) -> str | None:
        """Returns the link's target only if the script writes in it, since a dataset may have millions of files."""
        target = os.path.realpath(self.root / link)
        if not os.path.isdir(target) or is_inside(target, str(self.root)) or is_inside(str(self.root), target):
            return None
        written = os.stat(target).st_mtime_ns >= launched or any(is_inside(path, target) for path in writes.writers)
        return target if written else None

    def _models_elsewhere(self, writes: Writes) -> set[str]:
        """Returns models saved outside the working folder, and what was written beside them, such as a config."""
        outside = [path for path in writes.writers if not path.startswith(self._prefix)]
        models = {path for path in outside if path in writes.models or named_like_a_save(os.path.basename(path))}
        folders = {folder for folder in set(map(os.path.dirname, models)) if self._on_own_disk(Path(folder))}
        shared = ("/", "/tmp", os.path.expanduser("~"))
        return {
            path
            for path in outside
            if (folder := os.path.dirname(path)) in folders and (path in models or folder not in shared)
        }
