"""Runs one training of a framework through the job's session.

The script sets up in restart mode, and the job goes back to that mode whenever no worker has the state. In between,
each piece of the loop that uses a collective ends at a commit point, and runs again if a peer is lost before that.
"""

from __future__ import annotations

import contextlib
import math
import os
import zlib
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist

from elastic_agent import waits
from elastic_agent.comm import default_group
from elastic_agent.comm.process_group import Group, own_row
from elastic_agent.integrations.in_place import late_set_up, obstacles
from elastic_agent.integrations.in_place.appends import Appends
from elastic_agent.integrations.in_place.client import FrameworkClient
from elastic_agent.integrations.in_place.handover import FrameworkSession, Training, Unshareable
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import PeerLost
from elastic_agent.recovery import gpu_check, protocol
from elastic_agent.recovery.files import following, written_in
from elastic_agent.recovery.protocol import BoundaryReport, CommitPoint
from elastic_agent.recovery.restart_client import RestartClient

T = TypeVar("T")

_session: FrameworkSession | None = None  # All of a script's trainings share it.
_last: InPlace | None = None


class InPlace:
    def __init__(self, job: RestartClient, training: Training, session: FrameworkSession) -> None:
        self._job, self._training, self._session = job, training, session
        self.promoted = False  # At the last move, this process became rank 0.
        self.over = False
        self.calls_passed = 0  # How many calls of `run` have ended at a commit point.
        self._leads = not job.joining and os.environ["RANK"] == "0"
        self._set_up_for = None if job.joining else (os.environ["RANK"], os.environ["WORLD_SIZE"])
        self._entered: Group | None = None
        self._confirmed: object = None  # `Group.position` at the last commit point.
        self._depth, self._whole, self._shareable = 0, False, True
        self._starts_again = False
        self._reached = self._moved_at = training.step
        self.appends = Appends(job.setup.working_dir)

    @classmethod
    def create(cls, job: RestartClient, training: Training, device: torch.device) -> InPlace:
        """Collective, once the job is attached. A newcomer calls it alone. Call `enter` next."""
        global _session, _last
        _refuse_to_go_on(job)
        if _session is None:
            job.wait_for_commit()
            job.gather(None)
            gpu_check.prove(device, job.setup, job.send)
            if dist.is_initialized():
                dist.destroy_process_group()
            _session = FrameworkSession(job, FrameworkClient(job))
            job.last_checks.insert(0, lambda: _refuse_to_go_on(job))
        _session.state.training = training
        _last = cls(job, training, _session)
        return _last

    @classmethod
    def begin(cls, job: RestartClient, training: Training, device: torch.device) -> InPlace:
        (live := cls.create(job, training, device)).enter()
        return live

    def enter(self) -> None:
        """Returns once this rank trains with its peers. A newcomer has then taken their state."""
        job, session = self._job, self._session
        job.left_in_place = False
        if not job.joining:
            session.enter_as_holder()
            return self._move()
        session.claim_base(job.models)
        session.client.send(m.Ready())
        session.admit()
        self._move()
        self._training.take(session.state.taken())
        self._reached = self._moved_at = self._training.step
        job.joining = False

    @property
    def group(self) -> Group:
        return self._session.group

    # Work that a loss may interrupt.

    def run(
        self,
        work: Callable[[], T],
        undo: Callable[[], object] | None = None,
        whole: bool = False,
        files: bool = False,
        long: bool = True,
    ) -> T:
        """Runs `work`, and again after `undo` if a peer is lost before all ranks have finished its collectives.

        Of nested calls the innermost is redone, unless the outer one is `whole` or has a collective to confirm.
        With `files`, all ranks must call it, and it returns once what `work` has written is stored.
        `long` work may stand still for any time, so by default it does not count as a hang.
        """
        if self.is_part_of_other_work():
            return work()

        def attempt() -> tuple[T, torch.Tensor | None]:
            if files:
                self._session.before_call()
            with waits.declared("long work") if long else contextlib.nullcontext():
                result = work()
            if files:  # This comes before the commit point, so that files which are lost with a node are written again.
                self._session.client.store_outputs(self.group, insist=False)
            return result, _nothing() if files or Group.position != self._confirmed else None

        result, sums = self._repeat("call", attempt, undo, whole or files)
        self.calls_passed += sums is not None
        return result

    def summed(self, work: Callable[[], torch.Tensor], undo: Callable[[], object] | None = None) -> torch.Tensor:
        """Runs a step's passes as a whole, and returns the sum of the float64 vectors that they give on all ranks."""
        sums = self._repeat("step", lambda: (None, work()), undo, whole=True)[1]
        assert sums is not None
        return sums

    def start_again(self) -> NoReturn:
        """Has the running work redone on this rank only, since the ranks have regrouped before its first collective."""
        self._starts_again = True
        raise PeerLost("A worker was lost.")

    def is_part_of_other_work(self) -> bool:
        """Whether what is run now can have no commit point of its own."""
        return self.over or self._whole or bool(self._depth and Group.position != self._confirmed)

    def _recover(self, error: Exception) -> None:
        self._session.recover(error)
        self._move()

    def _repeat(
        self,
        point: CommitPoint,
        attempt: Callable[[], tuple[T, torch.Tensor | None]],
        undo: Callable[[], object] | None,
        whole: bool,
        admitting: bool = False,
    ) -> tuple[T, torch.Tensor | None]:
        """`attempt` returns its result, and this rank's values for the commit point if it needs one."""
        outer, self._depth, self._whole = self._whole, self._depth + 1, whole
        try:
            while True:
                lost = None
                try:
                    result, values = attempt()
                except Exception as error:
                    if not self._starts_again:
                        used_peers = isinstance(error, PeerLost) or Group.position != self._confirmed
                        if not (self.group.aborted and used_peers):
                            raise
                        lost = PeerLost(str(error))  # The error's traceback would keep the step's activations alive.
                else:
                    if values is None and not self._starts_again:
                        return result, None
                    if values is not None and (sums := self._agree(point, values, admitting)) is not None:
                        return result, sums
                self._starts_again = False
                if lost:
                    self._recover(lost)
                if undo:
                    undo()
        finally:
            self._depth, self._whole = self._depth - 1, outer

    def _agree(self, point: CommitPoint, values: torch.Tensor, admitting: bool = False) -> torch.Tensor | None:
        sums = self._session.agree(point, values)
        # A peer that has gone on to an admission waits there, and would not take part in the collective of a move.
        if sums is None or not admitting:
            self._move()
        return sums

    # Between steps.

    def boundary(self, loss: torch.Tensor | float | None = None, can_save: bool = True, admits: bool = True) -> None:
        """Collective. Agrees on a check of the replicas, a checkpoint and a change of members, and carries them out."""
        job, session, step = self._job, self._session, self._training.step
        session.report(m.Progress(step=step))
        stepped, self._reached = step != self._reached, step
        if stepped:
            job.reach(step)
        periodic = stepped and (step - self._moved_at) % protocol.COMPARE_EVERY == 2
        check = periodic or (stepped and job.suspect) or (loss is not None and not math.isfinite(loss))
        appended, table = self.secure_files(), None
        while table is None:
            row = [session.boundary_report().generation * admits, check, can_save and job.wants_save, self._shareable]
            table = self._agree("boundary", own_row(self.group, [*row, len(appended)], len(row) + 1))
        generations, checks, saves, shareable, appends = table.view(-1, len(row) + 1).T.long().tolist()
        if any(appends):
            self.appends.keep(self.run(lambda: self.group.broadcast_bytes(appended, 0), whole=True))
        if any(checks):
            self.run(lambda: job.check(step), whole=True)
        if any(saves):
            self.run(self._save, whole=True)
        self._shareable = all(shareable)
        if generation := protocol.decide_boundary([BoundaryReport(each) for each in generations]).generation:
            self._admit(generation)

    def secure_files(self) -> bytes:
        """Returns what rank 0 has appended to its files, for the others to keep. It stores any other change at once."""
        if self.group.rank() or self.group.size() == 1:  # The loss of a lone worker takes the files back too.
            return b""
        if (appended := self.appends.collect(written_in(self._job.folders))) is None:
            self._store_files()
        return appended or b""

    def _store_files(self) -> None:
        self._session.client.store_outputs(self.group, insist=False)
        self.appends.unstored_bytes = 0

    def _save(self) -> None:
        self._training.save()
        if self._session.checkpointer.is_milestone(self._training.step):
            self._job.wait_for_commit()  # Going on sooner would lose this very step with any one rank.

    def _admit(self, generation: int) -> None:
        session = self._session
        if not self.group.rank():  # A newcomer has none of its earlier appends.
            self._store_files()

        def prepare() -> tuple[str | None, torch.Tensor]:
            try:
                if self._shareable:
                    session.state.prepare()
            except Unshareable as reason:
                return str(reason), _nothing()
            return None, _nothing()

        if reason := self._repeat("call", prepare, None, whole=True, admitting=True)[0]:
            self._shareable = False
            self._move()
            session.client.send(m.Fallback(reason=reason, joins_only=True))
            self.run(self._stand_still_once(), whole=True)
            return
        session.admit(generation)
        session.state.release()
        self._move()

    def _stand_still_once(self) -> Callable[[], None]:
        """Gives work that waits until the driver ends this generation, which it does to drop the newcomers."""
        group = self.group

        def wait() -> None:
            if self.group is group:
                group.wait_until_aborted()
                raise PeerLost("The generation has ended.")

        return wait

    def end(self, save: Callable[[], None]) -> None:
        """Collective. `save` makes the final checkpoint. A loss after this restarts every worker from there."""
        job, session, step = self._job, self._session, self._training.step
        session.report(m.Progress(step=step))
        self.run(save, whole=True)
        now = os.environ["RANK"], os.environ["WORLD_SIZE"]
        moved = any(self.run(lambda: job.gather(now != self._set_up_for), whole=True))
        while True:
            if moved and (stale := obstacles.rank_read_later()):
                # With no checkpoint all steps are taken again, and the ranks must then stay as they are.
                reason = f"the workers have changed, and the code after the training reads {stale}"
                job.restart(reason, for_good=not job.saves())
            if session.finish(step, None):
                break
            self._recover(PeerLost())
            moved = True
        self.over = True

    # Changes of the group.

    def _move(self) -> None:
        """Tells the job and the framework if the group has changed."""
        session, group = self._session, self._session.group
        if group is not self._entered:
            self._entered, self._moved_at = group, self._training.step
            session.publish()
            self._job.move_to(group, session.generation, self._local_rank(group))
            self.promoted, self._leads = group.rank() == 0 and not self._leads, group.rank() == 0
            if self.promoted:
                with following():
                    self.appends.make_up()
            self._training.moved()
        self._confirmed = Group.position

    def _local_rank(self, group: Group) -> int:
        """LOCAL_RANK goes on naming the process's GPU, so it may no longer count the node's ranks."""
        node = zlib.crc32(f"{self._job.setup.address} {self._job.working_dir}".encode())
        try:
            nodes = [each for (each,) in group.gather_rows([node])]
        except PeerLost:  # The next commit point finds the group aborted.
            return group.rank()
        places = {"GROUP_RANK": list(dict.fromkeys(nodes)).index(node), "LOCAL_WORLD_SIZE": nodes.count(node)}
        places["GROUP_WORLD_SIZE"] = len(set(nodes))
        os.environ.update({name: str(value) for name, value in places.items()})
        return nodes[: group.rank()].count(node)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Surrounds set-up code that runs again on this rank only. It cannot wipe out files that training wrote."""
        position, own = Group.position, Group(dist.HashStore(), 0, 1, "127.0.0.1")
        default_group.install(own)
        whole, self._whole = self._whole, True
        try:
            with late_set_up.guarded(self._job.setup.working_dir):
                yield
        finally:
            own.abort_with("The set-up is over.")
            default_group.install(self.group)
            Group.position, self._whole = position, whole


def _refuse_to_go_on(job: RestartClient) -> None:
    if _last and not _last.over:
        job.restart("the script goes on after a training that broke off", for_good=True)


def _nothing() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.float64, device="cpu")
