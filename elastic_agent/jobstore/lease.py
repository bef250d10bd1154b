"""The lease that gives a job one writer: the run with the highest number. See docs/reference/checkpoints.md.

A number is taken by a write that fails if the key exists, and only `delete` removes such keys. No other condition
is needed, so folders do as well as S3. Time decides only when a takeover is tried, and safety does not rest on it.
"""

from __future__ import annotations

import contextlib
import re
import time
import uuid
from collections.abc import Iterable
from typing import Any

from elastic_agent.protocol.errors import ElasticError, KeyExists, MissingKey
from elastic_agent.protocol.spec import Run
from elastic_agent.storage import Storage
from elastic_agent.storage.base import Unfinished, lacks_conditional_writes

WRITE_TEST = "write-test"


class LeaseLost(ElasticError):
    """A later run has taken the job over, or the job has been deleted."""


def run_key(run: int, file: str) -> str:
    return f"runs/{run:06d}/{file}"


def runs(storage: Storage) -> list[int]:
    return [int(match[1]) for key in storage.keys("runs") if (match := re.fullmatch(r"runs/(\d+)/run\.json", key))]


def require_conditional_writes(storage: Storage) -> None:
    """Tests the store with a key that is then left in place, so that two drivers can test at once."""
    try:
        for _ in range(2):
            storage.put(WRITE_TEST, uuid.uuid4().hex.encode(), replace=False)
    except KeyExists:
        return
    storage.delete([WRITE_TEST])
    raise lacks_conditional_writes(storage.url, "it let one replace an existing object")


def _sign_of_life(storage: Storage, run: int) -> list[bytes]:
    """Reads what a live driver keeps rewriting. Releases that had no lease rewrite only the status."""
    found = []
    for file in ("lease", "status.json"):
        with contextlib.suppress(MissingKey):
            found.append(storage.get(run_key(run, file)))
    return found


def is_renewed(storage: Storage, run: int, term: float) -> bool:
    """Watches for a change and compares no clocks, since the other driver may be on another machine."""
    first, deadline = _sign_of_life(storage, run), time.monotonic() + term
    while True:
        time.sleep(term / 32)
        last_look = time.monotonic() >= deadline  # The clock is read first, since the answer may be slow.
        if _sign_of_life(storage, run) != first:
            return True
        if last_look:
            return False


class LeasedStorage:
    """Storage as a driver uses it. Commits and deletions raise LeaseLost once a later run exists.

    A commit is confirmed after it is written. A later run looks at storage only once it exists, so it has seen every
    confirmed commit, and its fence voids those that it has not seen. A deletion is confirmed after its keys were
    chosen, so they are from before any takeover, however late it is carried out.
    """

    def __init__(self, storage: Storage, run: int, run_id: str | None = None) -> None:
        self._storage, self._run, self._run_id = storage, run, run_id
        self._deleted = False

    def confirm(self) -> None:
        # This lists the keys and does not read one, since NFS remembers for a while that a name was missing.
        if (newest := max(runs(self._storage), default=0)) < self._run or self._name_is_reused():
            self._deleted = True
            raise LeaseLost(
                f"The job has been deleted from {self.url}, so this driver (run {self._run}) saves no more."
            )
        if newest > self._run:
            raise LeaseLost(
                f"Run {newest} has taken the job over in {self.url}, after this driver (run {self._run}) was silent or "
                "cut off from storage. Nothing that this run saved since then counts. The job goes on where it was "
                "submitted again."
            )

    def _name_is_reused(self) -> bool:
        """After a deletion, the next job of that name numbers its runs from 1 again."""
        return bool(self._run_id) and (
            Run.from_json(self._storage.get(run_key(self._run, "run.json"))).id != self._run_id
        )

    def renew(self) -> None:
        self._storage.put(run_key(self._run, "lease"), uuid.uuid4().hex.encode())
        self.confirm()

    def put(self, key: str, data: bytes, *, replace: bool = True) -> None:
        """A write without `replace` is a commit. The others are the run's own record, which outlasts a takeover."""
        if replace and self._deleted:
            return
        self._storage.put(key, data, replace=replace)
        if not replace:
            try:
                self.confirm()
            finally:
                if self._deleted:  # No fence would keep the next job of this name from resuming it.
                    self._storage.delete([key])

    def delete(self, keys: Iterable[str]) -> None:
        if chosen := list(keys):
            self.confirm()
            self._storage.delete(chosen)

    def abort(self, write: Unfinished) -> None:
        self.confirm()
        self._storage.abort(write)

    def __getattr__(self, name: str) -> Any:
        """Reads and uploads need no lease, since an upload counts only once a commit names it."""
        return getattr(self._storage, name)
