"""Connects a framework's adapter to the job, and saves its checkpoints.

The script sets up in restart mode, where every change of size restarts the workers. For the length of a training,
integrations/in_place/ may then give this client a group that survives a loss, with `move_to`.

An adapter saves each of the script's trainings under a name. The newest save's state is a sharded checkpoint, which
`Checkpointer` uploads as it does for `job.steps`. Each name also has a folder, which `save_folders.py` describes.

Methods marked collective must be called by every rank, in the same order.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from elastic_agent import retries, waits
from elastic_agent.comm.process_group import Group
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import SEPARATE_COPIES, DamagedCheckpoint, PeerLost, UsageError
from elastic_agent.protocol.manifest import CheckpointId
from elastic_agent.protocol.spec import ScriptSetup
from elastic_agent.recovery import adapter_state, fetched_state, files, metrics
from elastic_agent.recovery.agent_requests import AgentRequests
from elastic_agent.recovery.checkpointer import Checkpointer
from elastic_agent.recovery.connection import Connection
from elastic_agent.recovery.finite import not_finite
from elastic_agent.recovery.health import Health, gathered
from elastic_agent.recovery.protocol import COMPARE_EVERY
from elastic_agent.recovery.save_folders import STATE_FILE, STEP_FILE, SaveFolders, state_file
from elastic_agent.storage import Storage

T = TypeVar("T")

_current: RestartClient | None = None


def current() -> RestartClient | None:
    """Returns None without `elastic-train submit`, and once the script has called `init()`."""
    return _current


def make_current(client: RestartClient | None) -> None:
    global _current
    _current = client


class RestartClient(AgentRequests):
    def __init__(self, setup: ScriptSetup, connection: Connection) -> None:
        super().__init__(setup, connection)
        self._saves = SaveFolders(Path(setup.saves_dir))
        # These are called when the script has ended well. One that raises fails the job.
        self.last_checks: list[Callable[[], None]] = [self._check_joined, self.wait_for_commit]
        self.save_order: m.Save | None = None  # The newest request for a checkpoint that this rank has heard of.
        self._agreed = m.Save(request=0, halt=False)  # The newest that any rank had heard of, at the last `due`.
        self._attached, self._begun = False, set[str]()  # `_begun` names the trainings that this process has entered.
        # The last checkpoint that this process has made, and the last that the driver has committed.
        self._made: CheckpointId | None = None
        self._committed: CheckpointId | None = None
        self._group: dist.ProcessGroup | None = None
        self._own_groups: list[dist.ProcessGroup | None] = []
        self._health, self._steps = Health({}), 0
        self._owed: int | None = None  # A multiple of --keep-every that has been reached and not yet saved.
        self.in_place: Group | None = None  # The group that it was last moved to.
        self.left_in_place = False  # That training has ended, and no other has taken the group up.
        self._local_rank: int | None = None

    @property
    def local_rank(self) -> int:
        return int(os.environ["LOCAL_RANK"]) if self._local_rank is None else self._local_rank

    @property
    def trainings(self) -> int:
        """How many trainings this process has entered."""
        return len(self._begun)

    def move_to(self, group: Group, generation: int, local_rank: int) -> None:
        self.in_place, self._group, self._local_rank = group, group if group.size() > 1 else None, local_rank
        self._attached, self._agreed = True, m.Save(request=0, halt=False)
        if self._made and self._made.generation != generation:  # It may never be committed.
            self._made = None
        os.environ[m.GENERATION_VARIABLE] = str(generation)

    def has_other_groups(self, groups: Iterable[dist.ProcessGroup]) -> bool:
        return any(each not in (dist.group.WORLD, *self._own_groups) for each in groups)

    def obey(self, order: m.Message) -> None:
        match order:
            case m.Save():
                self.save_order = order
            case m.Generation(planned=False) | m.Suspend():
                self.save_order = None  # The driver repeats whatever it still wants.
            case m.CheckpointStored():
                self._committed = order.checkpoint
            case _:
                super().obey(order)

    # The training loop.

    def watch(self, objects: Mapping[str, object], replicated: bool = True) -> None:
        """Call it before a save is loaded. The modules and optimizers among `objects` must then stay finite.

        If they are `replicated`, what the optimizers train must also stay equal on all ranks.
        """
        self._health, self._steps = Health(objects, replicated), 0

    def form_group(self) -> None:
        """Collective. A script that the job does not save for needs only this, for `due` to check its replicas."""
        self._check_joined()
        if self.in_place:
            self._group, self.left_in_place = self.in_place if self.in_place.size() > 1 else None, True
        elif int(os.environ["WORLD_SIZE"]) > 1:
            if not dist.is_initialized():
                raise UsageError(SEPARATE_COPIES)
            # The group is on the CPU, so that asking does not wait for the GPU. Rank 0 may rightly be busy for hours.
            self._group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
            self._own_groups.append(self._group)

    def _check_joined(self) -> None:
        if self.joining:
            raise UsageError("the script did not come to the training that its peers are in")

    def undo_set_up(self) -> None:
        """Collective. Puts back the stored files that a restarted script has changed, such as a CSV that it emptied.

        Only a process's first call does anything.
        """
        with files.following():
            self.gather(None)  # The node's other ranks may still be writing.
            self._ask(m.UndoSetUp())

    def attach(self, name: str, undo_set_up: bool = True) -> None:
        """Collective. Begins a training, which calls `due` after each step, so that a notice needs no SIGTERM."""
        origin, kind = self.setup.run.origin, name.rpartition("-")[0]
        if origin and not self._begun and not self._saves.has_kind(kind):
            raise UsageError(
                f"The checkpoint of --from {origin} does not fit this script: it was saved by another kind of training "
                "loop. Leave out --from, and load the weights that `elastic-train export` gives."
            )
        self.form_group()
        if undo_set_up and not self.in_place:
            self.undo_set_up()
        with waits.declared("waiting"):
            if not self.newest(name):  # This is slow, so it is not left to a first save that may race a notice.
                self._keep_other_states(name)
            self.gather(None)
        self._attached = True
        self._begun.add(name)
        self.send(m.Attached(attached=True, generation=int(os.environ[m.GENERATION_VARIABLE])))

    def detach(self) -> None:
        if not self.in_place:  # There, a final checkpoint is committed already, and any other may never be.
            self.wait_for_commit()
        self._group, self._attached, self._owed = None, False, None
        self.send(m.Attached(attached=False))

    def gather(self, value: Any) -> list[Any]:
        """Collective, while attached. Returns each rank's value."""
        return gathered(value, self._group)

    def due(self, step: int | None = None, loss: torch.Tensor | float | None = None) -> bool:
        """Collective. Returns whether to `save` now.

        After a step, give its number and this rank's loss. The model is then checked if any rank's loss is not finite,
        and otherwise after the second step and every hundredth.
        """
        if self.left_in_place:
            self.restart("a training that cannot recover in place follows one that did", for_good=True)
        order, alarmed = self.save_order or self._agreed, loss is not None and not math.isfinite(loss)
        flags = torch.tensor([order.request, order.halt, alarmed, self.wants_save], device="cpu")
        if self._group:
            dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
        request, halt, alarmed, wanted = flags.tolist()
        self._agreed = m.Save(request=request, halt=halt)
        if step is not None:
            self._steps += 1
            if alarmed or self._health.suspect or self._steps % COMPARE_EVERY == 2:
                self.check(step)
            self.reach(step)
        return bool(wanted) or self._owed is not None

    @property
    def wants_save(self) -> bool:
        order = self.save_order or self._agreed
        return self._owed is not None or (bool(order.request) and order.request > self.checkpointer.served)

    @property
    def suspect(self) -> bool:
        return self._health.suspect

    @property
    def models(self) -> list[torch.nn.Module]:
        return [each for each in self._health.objects.values() if isinstance(each, torch.nn.Module)]

    def replicas(self, frozen: bool = False) -> list[torch.Tensor]:
        return self._health.replicas(frozen)

    def reach(self, step: int) -> None:
        """Notes a finished step, for --keep-every. `due` does so too, when it is given the step."""
        if self._owed not in (None, step):
            raise UsageError(
                f"--keep-every needs a checkpoint at step {self._owed}, and the job cannot save this script there. "
                "If it can save only every few steps, give a multiple of those. Otherwise submit the job without it."
            )
        saved = self._made and self._made.step == step
        self._owed = step if self._attached and self.checkpointer.is_milestone(step) and not saved else None

    def check(self, step: int) -> None:
        """Collective. Repairs the watched replicas if they differ, and fails the job if no sound one is left."""
        problem, repair = self._health.check(step, self._group, saved=self._attached)
        if problem:
            self.wait_for_commit()  # The error names the last checkpoint, which must then be in storage.
            last = max(self._saves.steps(), default="the one it resumed from" if self.saves() else None)
            raise not_finite(problem, step, self.gather(last)[0])
        if repair:
            self.warn(repair)

    # Checkpoints.

    def saves(self) -> list[Path]:
        """Returns the folder of each name's last save."""
        return [last for name in self._saves.names() if (last := self.newest(name))]

    def newest(self, name: str) -> Path | None:
        """Returns the folder of the last save under this name. A newcomer has no use for it, and gets None."""
        return None if self.joining else self._saves.newest(name)

    def load(self, name: str) -> dict[str, Any]:
        """Returns a new copy of the state that was last saved under this name, or {} if there is none.

        Its "models" may lack the values of their frozen parameters, so pass them through `complete` to load them.
        """
        if not (folder := self.newest(name)):
            return {}
        return dict(adapter_state.load(file)) if (file := state_file(folder)) else self._fetch(fetched_state.load)

    def complete(self, saved: list[dict[str, Any]], models: Iterable[torch.nn.Module]) -> list[dict[str, Any]]:
        """Adds the frozen parameters to loaded state dicts. Those that `models` have right now are not downloaded."""
        if not fetched_state.lacks_frozen(saved):
            return saved
        present = [model.state_dict() for model in models]
        return self._fetch(functools.partial(fetched_state.complete, saved=saved, present=present))

    def save(
        self, name: str, step: int, state: Mapping[str, Any], texts: Mapping[str, str], final: bool = False
    ) -> None:
        """Collective, while attached. Saves rank 0's `state`, and its `texts` as files in the save's folder.

        The upload goes on in the background, unless the save is a training's `final` one. If the job is to restart,
        this never returns. A model that fails `check` is never saved.
        """
        self.checkpointer.wait_for_upload()
        began, rank, last = time.monotonic(), int(os.environ["RANK"]), self.newest(name)
        self.due()
        # A newcomer's node may lack the last folder. This is also a barrier, so that no rank still looks at that.
        number = max(self.gather(int(last.name) if last else 0)) + 1
        self.check(step)
        with waits.declared("waiting"):
            self._keep_other_states(name)  # `attach` has done this, unless the script has gone back to this training.
            self._replace_folder(name, number, {**texts, STEP_FILE: str(step)} if rank == 0 else {})
        self._upload(step, state, self._agreed.request, final, began)
        if self._agreed.halt and self.in_place:
            self.in_place.wait_until_aborted()
            raise PeerLost("The generation has ended after a halt.")
        if self._agreed.halt:
            self._wait_for_restart()
        if final:
            self.wait_for_commit()

    def migrate(self, name: str, step: int, convert: Callable[[dict[str, Any]], Mapping[str, Any]] = dict) -> None:
        """Collective, while attached. If an older release made the newest save, stores it again as a checkpoint.

        Call it for the last training that has a save, once the set-up is undone. `convert` gives what `save` takes.
        """
        if self.newest(name) and not (self._made or os.environ[m.CHECKPOINT_VARIABLE]):
            self._upload(step, convert(self.load(name)), request=0, final=False, began=time.monotonic())

    def _upload(self, step: int, state: Mapping[str, Any], request: int, final: bool, began: float) -> None:
        """Collective. Copies this rank's share of rank 0's `state`, and uploads it in the background."""
        rank = int(os.environ["RANK"])
        checkpoint = CheckpointId(
            run=self.setup.run.number,
            generation=int(os.environ[m.GENERATION_VARIABLE]),
            step=step,
            final=final,
            serial=max(self.gather(self._made.serial if self._made else 0)) + 1,
        )
        with waits.declared("waiting"):
            metrics.flush()
            files.flush()
            replicas, objects = self._health.replicas(), self._health.objects
            flat, rank_0_only = adapter_state.split(None if rank else state, replicas, self.gather, objects)
            snapshot = self.checkpointer.snapshot(flat, rank, int(os.environ["WORLD_SIZE"]), rank_0_only)
        snapshot = dataclasses.replace(snapshot, seconds=time.monotonic() - began)
        self._made, self._owed = checkpoint, None
        self.checkpointer.save_in_background(checkpoint, request, snapshot)
        self.gather(None)  # Nodes may share a folder, so no rank writes again until all have copied their files.

    @waits.declared("waiting")
    def wait_for_commit(self) -> None:
        """Waits until the last checkpoint that this process has made is whole in storage."""
        with self.connection.changed:
            while self._made and not (self._committed and self._committed.order >= self._made.order):
                if self.in_place and self.in_place.aborted:
                    raise PeerLost("A worker was lost before the checkpoint was complete.")
                self.connection.changed.wait(0.1)

    @functools.cached_property
    def checkpointer(self) -> Checkpointer:
        return Checkpointer(self)

    def _keep_other_states(self, name: str) -> None:
        """Copies another training's state to its folder. Every restart needs it, and its checkpoint will be pruned."""
        for other in self.saves():
            # Rank 0's copy is stored. The other nodes need their own only for a training that is still to come.
            needed = not (int(os.environ["RANK"]) if other.parent.name in self._begun else self.local_rank)
            if needed and other.parent.name != name and not state_file(other):
                state = self._fetch(fetched_state.load)
                torch.save(state | {"models": self.complete(state["models"], ())}, other / STATE_FILE)

    def _replace_folder(self, name: str, number: int, texts: Mapping[str, str]) -> None:
        """On a full disk, it waits for room."""
        add = functools.partial(self._saves.add, name, number, texts, prune=self.local_rank == 0)
        retries.retry(add, OSError, lambda error: self.send(m.StorageFailed.of_own_disk(error)))

    @waits.declared("waiting")
    def _fetch(self, read: Callable[[Storage, CheckpointId, Path], T]) -> T:
        """Reads from the newest checkpoint, by way of the node's folder."""
        self.wait_for_commit()
        checkpoint = self._made or self._committed or CheckpointId.from_folder(os.environ[m.CHECKPOINT_VARIABLE])
        assert checkpoint
        try:
            return self.checkpointer.retrying(lambda storage: read(storage, checkpoint, self.working_dir.parent))
        except DamagedCheckpoint as error:
            # The files must go back to an older checkpoint too, and only a restart can do that.
            self.send(m.Damaged(checkpoint=checkpoint, reason=str(error)))
            self._wait_for_restart()
