"""Stores what `resume` needs besides the checkpoints: the working folder, the options, and the secrets' names."""

from __future__ import annotations

import contextlib
import re
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from elastic_agent import debug
from elastic_agent.checkpoint import catalog
from elastic_agent.filesync import catalog as versions
from elastic_agent.filesync import selection
from elastic_agent.filesync.inventory import INVENTORY_FILE, Inventory
from elastic_agent.filesync.patterns import is_secret
from elastic_agent.jobstore import run_changes
from elastic_agent.jobstore.runs import read_run_status
from elastic_agent.protocol.base import Sealed
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError, MissingKey
from elastic_agent.protocol.packages import PackageLock, split_logins
from elastic_agent.protocol.spec import JobSpec, Run, Submission
from elastic_agent.storage import Storage, file_checksum

_AGAIN = "Submit its script with the same --name and --storage."
_LOCK_KEY = "code/packages.json"


class StoredCode(Sealed):
    spec: JobSpec
    code_sha256: str
    env_names: tuple[str, ...]
    requirements: tuple[str, ...]
    finds_requirements: bool = False
    inventory: Inventory | None = None  # Earlier releases stored none.
    notifies: bool = False  # The run had a --notify URL, which is a secret and is not stored.


def store(storage: Storage, run: Run, submission: Submission, folder: Path) -> list[str]:
    """Stores the public files of the folder that was sent. Gives sentences on how this run differs from the last."""
    inventory = Inventory.read(folder) or selection.select(folder, env=submission.env).inventory
    with tempfile.TemporaryDirectory() as scratch:
        with zipfile.ZipFile(archive := Path(scratch, "code.zip"), "w") as packed:
            for name in sorted(inventory.public):
                entry = zipfile.ZipInfo(name)  # It has no time, so that the same code is stored once.
                entry.external_attr = (folder / name).stat().st_mode << 16
                packed.writestr(entry, (folder / name).read_bytes(), zipfile.ZIP_DEFLATED, 1)
        storage.upload(_archive_key(checksum := file_checksum(archive)), archive)
    requirements, logins = split_logins(submission.requirements)
    code = StoredCode(
        spec=run.spec,
        code_sha256=checksum,
        env_names=tuple(name for name in submission.env | logins if name != debug.VARIABLE),
        requirements=requirements,
        finds_requirements=submission.finds_requirements,
        inventory=inventory,
        notifies=bool(submission.notify),
    )
    storage.put(_record_key(run.number), code.seal())
    if earlier := [number for number in _runs(storage) if number < run.number]:
        with contextlib.suppress(ElasticError):  # A damaged record of another run is no reason to refuse this one.
            return _changes(storage, _read(storage, _last_that_counts(storage, earlier)), code, inventory)
    return []


def fetch(storage: Storage, folder: Path, warn: Callable[[str], None]) -> tuple[StoredCode, Inventory]:
    """Unpacks into `folder` the public files of the newest run, passing over runs that failed before they trained."""
    if not (runs := _runs(storage)):
        raise ElasticError(f"There is no stored code in {storage.url}. Check the name and --storage. Or else: {_AGAIN}")
    if (run := _last_that_counts(storage, runs)) != runs[-1]:
        warn(
            f"Run {runs[-1]} failed before it trained, so this takes the code and options of run {run}. "
            "For other code, submit it with the same --name and --storage."
        )
    code = _read(storage, run)
    return code, _unpack(storage, code, folder)


def store_lock(storage: Storage, lock: PackageLock) -> None:
    storage.put(_LOCK_KEY, lock.seal())


def read_lock(storage: Storage) -> PackageLock | None:
    try:
        return PackageLock.unseal(storage.get(_LOCK_KEY))
    except MissingKey:
        return None
    except DamagedCheckpoint:
        raise ElasticError(f"{storage.url}/{_LOCK_KEY} is damaged. Delete it to resolve the packages anew.") from None


def _changes(storage: Storage, old: StoredCode, new: StoredCode, inventory: Inventory) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        before = old.inventory or _unpack(storage, old, Path(scratch))
    return [
        *run_changes.of_inventory(before, inventory),
        *run_changes.of_spec(old.spec, new.spec),
        *run_changes.of_words("--requirements", split_logins(old.requirements)[0], new.requirements),
        *["The last run had --notify, and this one has not."] * (old.notifies and not new.notifies),
    ]


def _runs(storage: Storage) -> list[int]:
    return [int(match[1]) for key in storage.keys("code") if (match := re.fullmatch(r"code/run-(\d+)\.json", key))]


def _last_that_counts(storage: Storage, runs: list[int]) -> int:
    return next((run for run in reversed(runs) if not _failed_untrained(storage, run)), runs[-1])


def _read(storage: Storage, run: int) -> StoredCode:
    try:
        return StoredCode.unseal(storage.get(_record_key(run)))
    except DamagedCheckpoint:
        raise ElasticError(f"The record of the job's code in {storage.url} is damaged. {_AGAIN}") from None


def _unpack(storage: Storage, code: StoredCode, folder: Path) -> Inventory:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            storage.download(_archive_key(code.code_sha256), archive := Path(scratch, "code.zip"))
        except MissingKey:
            raise ElasticError(f"The job's code is missing from {storage.url}. {_AGAIN}") from None
        if file_checksum(archive) != code.code_sha256:
            raise ElasticError(f"The job's code in {storage.url} does not match its recorded hash. {_AGAIN}")
        with zipfile.ZipFile(archive) as packed:
            extract(packed, folder)
            names = set(packed.namelist()) - {INVENTORY_FILE}
    if code.inventory:
        return code.inventory
    # An earlier release stored every file that it sent. Its secrets are not stored again.
    secret = tuple(name for name in sorted(names) if is_secret(name))
    return Inventory(
        public={name: file_checksum(folder / name) for name in sorted(names - set(secret))},
        private=dict.fromkeys(secret, ""),
        secret=secret,
        env=dict.fromkeys(code.env_names, ""),
    )


def extract(archive: zipfile.ZipFile, folder: Path) -> None:
    """Extracts the archive with the files' modes, which zipfile itself drops."""
    for entry in archive.infolist():
        path = Path(archive.extract(entry, folder))
        if not entry.is_dir() and (mode := entry.external_attr >> 16 & 0o777):
            path.chmod(mode)


def _failed_untrained(storage: Storage, run: int) -> bool:
    """Whether the run failed before it trained. In restart mode, only a stored save shows that a run trained."""
    status = read_run_status(storage, run)
    if not status or status.state != "failed" or status.step > (status.checkpoint_step or 0):
        return False
    savers = {checkpoint.run for checkpoint in catalog.committed(storage)}
    return run not in savers | {version.run for version in versions.read(storage)[0] if version.has_save}


def _record_key(run: int) -> str:
    return f"code/run-{run:06d}.json"


def _archive_key(checksum: str) -> str:
    return f"code/{checksum}.zip"
