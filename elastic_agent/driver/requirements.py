"""Decides which packages a run installs: those that were asked for, or those that its working folder names."""

from __future__ import annotations

from pathlib import Path

from elastic_agent.control.state import Packages
from elastic_agent.jobstore import stored_code
from elastic_agent.packages import reading
from elastic_agent.protocol.packages import split_logins
from elastic_agent.protocol.spec import Submission
from elastic_agent.storage import Storage


class Requirements:
    """`logins` are secrets, so they go to the agents as variables, and the driver's state has only their names."""

    def __init__(self, submission: Submission, folder: Path) -> None:
        warnings: list[str] = []
        self._source, lines, self._asked = "--requirements", submission.requirements, bool(submission.requirements)
        if not lines and submission.finds_requirements and submission.on_cluster_of_init:
            self._source, lines = reading.find(folder, warnings.append)
        self._lines, self.logins = split_logins(lines)
        self.warnings = split_logins(warnings)[0]

    def packages(self, storage: Storage) -> Packages | None:
        if not self._lines:
            return None
        lock = stored_code.read_lock(storage)
        return Packages(self._source, self._lines, optional=not (self._asked or lock), lock=lock)
