"""`python -m elastic_agent.aws.autostop TIME|down|check`, on a head: ends the cluster once it has no job.

With a TIME, the head's start command leaves a watcher running, which is `init --autostop`. With `down`, a job's driver
leaves one that waits only a moment. A watcher is no part of Ray, so it outlives a crash. `check` ends nothing.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import sys
import time
import uuid

import psutil

from autoscaler import ray_private
from elastic_agent.aws import api, cluster_file, layout
from elastic_agent.aws.termination import OwnCluster
from elastic_agent.client import options
from elastic_agent.driver import tenancy
from elastic_agent.protocol.errors import ElasticError

_POLL, _ANSWER_WITHIN = 5.0, 30.0
# After a crash, workers store a last checkpoint. `ray up` also has Ray stopped for a moment.
_AFTER_CRASH = 300.0
# Ray keeps a supervisor for each submitted job. A job's driver and agents may outlive whatever started them.
_JOB_ACTORS = ("JobSupervisor", "Driver", "AgentActor")
_log = logging.getLogger(__name__)


class IdleWatcher:
    def __init__(self, idle: float, for_down: bool) -> None:
        self._idle, self._for_down = idle, for_down
        self._busy_at, self._said = time.monotonic(), ""
        self._seen = _ask_ray() if for_down else None
        self._session = self._seen and self._seen.session
        self._config_at = tenancy.cluster_config().stat().st_mtime
        self._mark = uuid.uuid4().hex
        if not for_down:
            (tenancy.folder() / "newest").write_text(self._mark)

    def look(self) -> bool:
        """Ends the cluster if that is due. Returns whether the watcher has nothing more to do."""
        with tenancy.vacant() as vacant:
            pass
        due = self._is_due() if vacant else self._stay("A job is running.")
        if self._is_replaced():
            _log.info("`ray up` has run since this watcher started, so it ends.")
            return True
        if not due:
            return False
        with tenancy.vacant() as vacant:
            if ended := vacant and OwnCluster().end(self._is_due):
                _log.info("The cluster's instances are terminated.")
        return ended

    def _is_due(self) -> bool:
        before, self._seen = self._seen, _ask_ray()
        config_before, self._config_at = self._config_at, tenancy.cluster_config().stat().st_mtime
        if reasons := tenancy.reasons_to_stay():
            return self._stay(" ".join(reasons))
        if self._config_at != config_before:
            return self._stay("`ray up` is running.")
        if self._seen and (self._seen.busy or self._seen != before):  # A short job may fit between two looks.
            return self._stay("A job is running.")
        if not self._seen and _raylet_lives():  # Once Ray has really gone, the raylet ends within minutes.
            return self._stay("Ray does not answer, and may be running a job.")
        self._say("There is no job." if self._seen else "Ray is not running.")
        return time.monotonic() - self._busy_at >= (self._idle if self._seen else max(self._idle, _AFTER_CRASH))

    def _is_replaced(self) -> bool:
        if self._for_down:
            self._session = self._session or (self._seen and self._seen.session)
            return self._seen is not None and self._seen.session != self._session
        wanted = layout.autostop(cluster_file.parse(tenancy.cluster_config()))
        return not wanted or (tenancy.folder() / "newest").read_text() != self._mark

    def _stay(self, reason: str) -> bool:
        self._say(reason)
        self._busy_at = time.monotonic()
        return False

    def _say(self, text: str) -> None:
        if text != self._said:
            _log.info(text)
        self._said = text


def _ask_ray() -> ray_private.JobActivity | None:
    """Asks from a child process, since Ray's client may hang, or end its process, when Ray has gone."""
    processes = multiprocessing.get_context("fork")
    answer, sender = processes.Pipe(duplex=False)

    def ask() -> None:
        sys.stderr = os.fdopen(os.dup(2), "w")  # Python's errors are logged, and not the client's pages of native ones.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        sender.send(ray_private.job_activity(_JOB_ACTORS))

    child = processes.Process(target=ask)
    with answer:
        with sender:
            child.start()
        try:
            return answer.recv() if answer.poll(_ANSWER_WITHIN) else None
        except EOFError:
            return None
        finally:
            child.kill()
            child.join()


def _raylet_lives() -> bool:
    found = (process.info for process in psutil.process_iter(["name", "status"]))
    return any(each["name"] == "raylet" and each["status"] != psutil.STATUS_ZOMBIE for each in found)


def _detach() -> None:
    """Leaves the caller's session and family, which end with an SSH connection or an actor."""
    with open(os.devnull) as nothing, (tenancy.folder() / "log").open("a") as log:
        if os.fork():
            os._exit(0)
        os.setsid()
        for descriptor, file in enumerate((nothing, log, log)):
            os.dup2(file.fileno(), descriptor)
    os.chdir("/")


def _check() -> None:
    with api.explained():
        OwnCluster().check()


def main(task: str) -> None:
    if task == "check":
        return _check()
    if task != "down":
        try:
            _check()
        except ElasticError as error:  # `ray up` shows this. The watcher starts all the same, in case it passes.
            print(f"Warning: --autostop may fail to end this cluster. {error}", file=sys.stderr, flush=True)
    idle = tenancy.DOWN_AFTER if task == "down" else options.duration("--autostop", task)
    watcher = IdleWatcher(idle, for_down=task == "down")
    _detach()
    logging.basicConfig(format=f"%(asctime)s [{task}] %(message)s", force=True)
    _log.setLevel(logging.INFO)
    while True:
        try:
            if watcher.look():
                return None
        except Exception as error:  # If this loop ended, the head would be billed for ever.
            _log.warning("This failed, and will be tried again: %r", error)
        time.sleep(_POLL)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except ElasticError as refusal:
        sys.exit(str(refusal))
