"""The file in which a node's agents share the cloud's latest answer, and the lock that lets one ask at a time."""

import fcntl
import hashlib
import json
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from autoscaler.notices.notice import Notice


@dataclass(frozen=True)
class Look:
    """The outcome of asking the cloud once for a notice."""

    notice: Notice = field(default_factory=Notice)
    began: float = float("-inf")  # By time.monotonic(), which the processes of a machine share.
    failures: int = 0  # How many attempts in a row have failed, by any agent.


class Board:
    def __init__(self, node_id: str) -> None:
        self._name = hashlib.sha256(node_id.encode()).hexdigest()[:32]

    def read(self) -> Look:
        try:
            fields = json.loads(self._path(".json").read_text())
            return Look(Notice(**fields["notice"]), float(fields["began"]), int(fields["failures"]))
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return Look()

    def write(self, look: Look) -> None:
        draft = self._path(".draft")
        draft.write_text(json.dumps(asdict(look)))
        draft.replace(self._path(".json"))

    @contextmanager
    def try_lock(self) -> Iterator[bool]:
        """Yields whether the lock was free. It is held for one look only, so an idle agent keeps nobody waiting."""
        with self._path(".lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                ours = True
            except BlockingIOError:
                ours = False
            try:
                yield ours
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough if a data loader forked meanwhile.

    def _path(self, suffix: str) -> Path:
        # This is checked each time, since temporary folders get swept. Whoever can write here can forge a notice.
        folder = Path(tempfile.gettempdir(), f"elastic-train-notices-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise PermissionError(f"{folder} is not a private folder")
        return folder / (self._name + suffix)
