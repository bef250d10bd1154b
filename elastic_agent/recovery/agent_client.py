"""An in-place worker's connection to the driver, through its agent.

A background thread receives the driver's orders. An unplanned `Generation` or a `Suspend` aborts the current process
group at once, which ends every collective in progress with `PeerLost`. The training thread then regroups.
"""

from __future__ import annotations

import functools
import os
import signal
import threading
import time
from collections.abc import Callable

from elastic_agent import oom, waits
from elastic_agent.comm import nccl
from elastic_agent.comm.process_group import Group
from elastic_agent.comm.rendezvous import Rendezvous
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import ElasticError, PeerLost
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.spec import SETUP_VARIABLE, SIGTERM_GRACE, ScriptSetup
from elastic_agent.recovery import files, gpu_check, metrics, restart_client, watchdog
from elastic_agent.recovery.connection import Connection

_PROGRESS_PERIOD = 0.2

current: AgentClient | None = None


def join() -> AgentClient | None:
    """Tells the driver that this worker recovers in place. Returns None if there is no driver."""
    if setup := os.environ.get(SETUP_VARIABLE):
        restart_client.make_current(None)
        AgentClient(ScriptSetup.from_json(setup)).announce(m.Initialized())
    return current


class AgentClient:
    def __init__(self, setup: ScriptSetup) -> None:
        self.setup = setup
        self.save_order: m.Save | None = None
        self.progress: m.Progress | None = None
        self.spared = False  # It has joined with no micro-batch, and has not come to its next inner loop.
        # Gives the generation whose group the script's own collectives would find aborted, if there is one.
        self.broken_generation: Callable[[], int | None] = lambda: None
        self._connection = Connection(setup.socket)
        self._changed = self._connection.changed
        self._rendezvous_by_number: dict[int, Rendezvous] = {}
        self._current: Rendezvous | None = None
        self._planned: Rendezvous | None = None
        self._departure = 0
        self._may_proceed = False
        folders = os.environ.pop(m.LOOP_ENDS_VARIABLE, "").split()
        self.loop_ends = tuple(filter(None, map(CheckpointId.from_folder, folders)))
        self._committed: CheckpointId | None = None
        self._requests, self._answered = 0, set[int]()
        self._place: tuple[int, int] | None = None  # The generation and rank that it last entered with.
        self._call_commits: int | None = None
        self._connection.listen(self._obey)
        threading.Thread(target=self._report_progress, daemon=True).start()

    def announce(self, initialized: m.Initialized) -> None:
        """Makes this the process's client, and tells the driver that the worker recovers in place."""
        global current
        current = self
        os.environ.pop(SETUP_VARIABLE, None)  # The script's own subprocesses must not join the job.
        nccl.survive_losses(functools.partial(gpu_check.restart, self.send))
        self.send(initialized)
        self.treat_sigterm_as_notice()
        metrics.send_through(self.send)
        watchdog.Watchdog(self.send).start()

    def send(self, message: m.Message) -> None:
        if isinstance(message, m.ShardSaved | m.Ended | m.Entered):
            metrics.flush()
        self._connection.send(message)

    def enter(self, entered: m.Entered, group: Group) -> None:
        """Reports that this worker has the state, and fetches files if its rank has changed or a call runs again."""
        files.begin_training()
        self.send(entered)
        before, self._place = self._place, (entered.generation, group.rank())
        moved, undo = not before or before[1] != group.rank(), self._call_commits == entered.commits
        self._call_commits, request = None, m.FetchFiles(generation=entered.generation, rank=group.rank())
        if moved or undo:
            with files.following():
                self._ask(request.model_copy(update={"moved": moved, "undo": undo}))
        else:
            self.send(request)

    def report_failure(self, error: BaseException) -> None:
        if isinstance(error, ElasticError):
            self.send(m.Refused(reason=str(error)))
            return
        if self.spared:
            # The script may need a value from its inner loop. If the error is a real one, it comes again.
            gpu_check.restart(self.send, f"It had no micro-batch in the step in which it joined, and raised {error!r}")
        gpu_check.restart_if_faulty(error, self.send)
        broken = self.broken_generation()
        if broken is None and isinstance(error, PeerLost):  # The loss surfaced only after the regroup.
            broken = 0
        self.send(oom.failing(error, broken))

    def treat_sigterm_as_notice(self) -> None:
        """Kubernetes and Slurm signal first and kill later. A handler of the script's own is left in place."""

        def warn(*_: object) -> None:
            # It is sent from a thread, since the interrupted code may be sending.
            threading.Thread(
                target=self.send, args=(m.NoticeReport(seconds_left=SIGTERM_GRACE, source="SIGTERM"),)
            ).start()

        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, warn)
            os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    @waits.declared("waiting")
    def rendezvous(self) -> Rendezvous:
        """Returns the generation to train in, and waits while there is none."""
        with self._changed:
            while self._current is None or self._current.ended:
                self._changed.wait()
            rendezvous = self._current
        nccl.wait_for_aborts()  # A worker whose GPU is broken must not arrive as a holder of the state.
        return rendezvous

    def prepared(self) -> int:
        """Returns the planned generation once its group is connected, or the one that this worker leaves at, or 0."""
        planned, departure = self._planned, self._departure
        # The rank that takes this one's place must find all that it wrote, and it may leave at any boundary from now.
        if departure:
            files.flush()
            self._ask(m.StoreFiles(until="noted"))
        return planned.number if planned and planned.everyone.connected else departure

    def adopt(self, number: int) -> None:
        """Makes a planned generation the current one, once the ranks have agreed to move to it."""
        with self._changed:
            if self._planned and self._planned.number == number:
                self._current, self._planned = self._planned, None
            elif number and number == self._departure:
                self._current = None  # This worker is leaving, and waits until its agent is released.

    def retire_before(self, rendezvous: Rendezvous) -> None:
        """Ends older generations. All ranks must have met in the new one, or a slow rank could still need the old."""
        with self._changed:
            for number in [number for number in self._rendezvous_by_number if number < rendezvous.number]:
                self._rendezvous_by_number.pop(number).end("The job has moved to a newer generation.")

    def wait_to_proceed(self, group: Group) -> bool:
        """Waits for the final commit, and fetches every node's files. Returns False if the group breaks first."""
        if not self._wait(lambda: self._may_proceed, group):
            return False
        assert self._place
        with files.following():
            self._ask(m.FetchFiles(generation=self._place[0], rank=self._place[1], everything=True))
        return True

    def wait_for_commit(self, checkpoint: CheckpointId, group: Group) -> None:
        """Waits until the checkpoint is whole in storage, or until the group breaks."""
        self._wait(lambda: bool(self._committed and self._committed.order >= checkpoint.order), group)

    def begin_next_loop(self, ready: m.Ready) -> None:
        known = self.loop_ends
        self.send(ready)
        self._wait(lambda: self.loop_ends != known, None)

    def before_call(self, generation: int, commits: int, group: Group) -> None:
        self._call_commits = commits
        files.flush()
        self._ask(m.StoreFiles(until="copied", call=(generation, commits)))

    def store_outputs(self, group: Group, insist: bool) -> None:
        files.flush()
        self._ask(m.StoreFiles(until="stored" if insist else "noted"), group)

    def capture_files(self, checkpoint: CheckpointId) -> None:
        """Copies the changed files aside, so that the checkpoint names them as they are now."""
        files.flush()
        self._ask(m.StoreFiles(until="copied", label=checkpoint.folder))

    def _ask(self, request: m.StoreFiles | m.FetchFiles, group: Group | None = None) -> None:
        """Sends a request about files to the agent, and waits for the answer or until the group breaks."""
        number = self._requests = self._requests + 1
        self.send(request.model_copy(update={"number": number}))
        self._wait(lambda: number in self._answered, group)
        self._answered.clear()

    @waits.declared("waiting")
    def _wait(self, done: Callable[[], bool], group: Group | None) -> bool:
        with self._changed:
            while not done() and not (group and group.aborted):
                self._changed.wait(0.1)
            return done()

    def _obey(self, order: m.Message) -> None:
        match order:
            case m.Generation():
                if not order.planned:
                    self._end_all()
                rendezvous = self._rendezvous_by_number[order.number] = Rendezvous(order, self.setup.address, self.send)
                if order.planned and self._current:
                    self._planned = rendezvous
                    if order.group_size:  # Newcomers connect these parts once they have sharded the model.
                        rendezvous.everyone.split(order.group_size)
                else:
                    self._current = rendezvous
            case m.Depart():
                self._departure = order.generation
            case m.Suspend():
                self._end_all()
            case m.StoreEntries() if order.generation in self._rendezvous_by_number:
                self._rendezvous_by_number[order.generation].store.receive(order.values)
            case m.Save():
                self.save_order = order
            case m.FilesDone():
                self._answered.add(order.number)
            case m.CheckpointStored():
                self._committed = order.checkpoint
            case m.NextLoop():
                self._end_all()
                self._may_proceed, self.loop_ends = False, order.loop_ends
            case m.Proceed():
                self._may_proceed = True

    def _end_all(self) -> None:
        for rendezvous in self._rendezvous_by_number.values():
            rendezvous.end("A worker was lost.")
        self._rendezvous_by_number.clear()
        # The driver repeats whatever it still wants.
        self._planned, self._departure, self.save_order = None, 0, None

    def _report_progress(self) -> None:
        # Progress is sent on a timer, so that short steps cost no message each.
        reported = None
        while True:
            time.sleep(_PROGRESS_PERIOD)
            if (progress := self.progress) is not reported and progress:
                self.send(reported := progress)
