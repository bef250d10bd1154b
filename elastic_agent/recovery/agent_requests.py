"""What a worker that has not called `init()` tells its agent and asks of it: restarts, notes and the script's files."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from elastic_agent import waits
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.spec import ScriptSetup
from elastic_agent.recovery.connection import Connection

STAYS_IN_RESTART_MODE = "restart mode"  # The name of a note.


class AgentRequests:
    def __init__(self, setup: ScriptSetup, connection: Connection) -> None:
        self.setup, self.gpu, self.job_name = setup, setup.gpu, setup.run.spec.name
        self.spec, self.working_dir, self.connection = setup.run.spec, Path(setup.working_dir), connection
        self.joining = False  # This process sets up alone, to join a training that recovers in place.
        self.folders = {os.path.realpath(self.working_dir)}  # What the script writes in these is stored.
        self._answers = 0
        self._warned: set[str] = set()

    def obey(self, order: m.Message) -> None:
        self._answers += isinstance(order, m.Proceed | m.FilesDone)

    def send(self, message: m.Message) -> None:
        self.connection.send(message)

    @waits.declared("waiting")
    def _ask(self, question: m.Message) -> None:
        with self.connection.changed:
            answers = self._answers
            self.send(question)
            self.connection.changed.wait_for(lambda: self._answers > answers)

    @waits.declared("waiting")
    def _wait_for_restart(self) -> NoReturn:
        while True:
            threading.Event().wait()

    def restart(self, reason: str, for_good: bool = False) -> NoReturn:
        """Has all workers of an in-place job start again. If `for_good`, they then stay in restart mode."""
        if for_good:
            self.note(STAYS_IN_RESTART_MODE, reason)
        self.send(m.Fallback(reason=reason))
        self._wait_for_restart()

    def warn(self, text: str) -> None:
        """Adds a warning to the job's log. Only rank 0's warnings are sent, and each of them once."""
        if os.environ["RANK"] == "0" and text not in self._warned:
            self._warned.add(text)
            self.send(m.Warn(text=text))

    def replaying(self, done: int, total: int) -> None:
        """Reports that data is being read again to reach the saved place, so that it does not count as a hang."""
        self.send(m.Replaying(done=done, total=total))

    def only_at(self, sizes: Iterable[int], reason: str) -> None:
        """From now on, the job runs only at these world sizes. At any other, this waits for the restart."""
        if self.joining:
            raise UsageError(reason)
        self.send(m.WorldSizes(sizes=(allowed := tuple(sizes)), reason=reason))
        if int(os.environ["WORLD_SIZE"]) not in allowed:
            self._wait_for_restart()

    def note(self, name: str, text: str) -> None:
        """Leaves a short text for the workers of this run's later generations."""
        self.send(m.Note(name=name, text=text))

    def noted(self, name: str) -> str | None:
        notes: dict[str, str] = json.loads(os.environ.get(m.NOTES_VARIABLE, "{}"))
        return notes.get(name)

    # The script's files.

    def keep(self, *folders: str | os.PathLike[str]) -> None:
        """Stores what is written in these folders from now on. That only matters outside the working folder."""
        self.folders |= set(map(os.path.realpath, folders))
        self._ask(m.Keep(folders=tuple(map(self.portable, folders))))

    def portable(self, folder: str | os.PathLike[str]) -> str:
        """Returns a path that is valid on every node, although each has the working folder in another place."""
        path = Path(os.path.abspath(folder))
        return str(path.relative_to(self.working_dir) if path.is_relative_to(self.working_dir) else path)

    def in_submitted_folder(self) -> bool:
        """Returns whether the script started with none of the files that the job has stored."""
        return os.environ.get(m.AS_SUBMITTED_VARIABLE) == "1"

    def start_over(self) -> None:
        """Has a script that begins at step 0 restarted, if it is among the files of later steps."""
        if not self.in_submitted_folder():
            self._ask(m.StartOver())

    def capture_files(self, checkpoint: CheckpointId) -> None:
        """Has the agent copy the node's files aside, so that they go with the checkpoint as they are now."""
        self._ask(m.StoreFiles(until="copied", label=checkpoint.folder))
