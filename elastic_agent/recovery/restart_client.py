"""What a framework's adapter needs from the job, in a script that a resize restarts.

Methods marked collective must be called by every rank, in the same order.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent import waits
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.errors import SEPARATE_COPIES, UsageError
from elastic_agent.protocol.spec import ScriptSetup
from elastic_agent.recovery import adapter_state, files, metrics
from elastic_agent.recovery.connection import Connection
from elastic_agent.recovery.finite import not_finite
from elastic_agent.recovery.health import Health, gathered
from elastic_agent.recovery.protocol import COMPARE_EVERY

_STEP_FILE = "step"
_STATE_FILES = ("state.pt", "trainer.ckpt")

_current: RestartClient | None = None


def current() -> RestartClient | None:
    """None without `elastic-train submit`, and once the script has called `init()`."""
    return _current


def make_current(resumable: RestartClient | None) -> None:
    global _current
    _current = resumable


class RestartClient:
    def __init__(self, setup: ScriptSetup, connection: Connection) -> None:
        self.gpu, self.job_name = setup.gpu, setup.run.spec.name
        self.spec, self.working_dir = setup.run.spec, Path(setup.working_dir)
        self._saves, self._connection = Path(setup.saves_dir), connection
        # Called when the script has ended well. One that raises fails the job.
        self.last_checks: list[Callable[[], None]] = []
        self._group: dist.ProcessGroup | None = None
        self._asked = self._agreed = self._served = self._answers = 0
        self._health, self._steps = Health({}), 0
        self._warned: set[str] = set()

    def obey(self, order: m.Message) -> None:
        if isinstance(order, m.Save):
            self._asked = order.request
        elif isinstance(order, m.Proceed):
            self._answers += 1

    def warn(self, text: str) -> None:
        """Adds a warning to the job's log. Only rank 0's warnings are sent, and each of them once."""
        if os.environ["RANK"] == "0" and text not in self._warned:
            self._warned.add(text)
            self._connection.send(m.Warn(text=text))

    def replaying(self, done: int, total: int) -> None:
        """Reports that data is being read again to reach the saved place, so that it does not count as a hang."""
        self._connection.send(m.Replaying(done=done, total=total))

    def only_at(self, sizes: Iterable[int], reason: str) -> None:
        """From now on, the job runs only at these world sizes. At any other, this waits for the restart."""
        allowed = tuple(sizes)
        self._connection.send(m.WorldSizes(sizes=allowed, reason=reason))
        if int(os.environ["WORLD_SIZE"]) not in allowed:
            with waits.declared("waiting"):
                threading.Event().wait()

    def keep(self, *folders: str | os.PathLike[str]) -> None:
        """Stores what is written in these folders from now on. It only matters outside the working folder."""
        self._ask(m.Keep(folders=tuple(map(self.portable, folders))))

    def portable(self, folder: str | os.PathLike[str]) -> str:
        """Returns a path that is valid on every node, although each has the working folder in another place."""
        path = Path(os.path.abspath(folder))
        return str(path.relative_to(self.working_dir) if path.is_relative_to(self.working_dir) else path)

    def watch(self, objects: Mapping[str, object], replicated: bool = True) -> None:
        """Call it before a save is loaded. The modules and optimizers among `objects` must then stay finite.

        If they are `replicated`, what the optimizers train must also stay equal on all ranks.
        """
        self._health, self._steps = Health(objects, replicated), 0

    def gather(self, value: Any) -> list[Any]:
        """Collective, while attached. Each rank's value."""
        return gathered(value, self._group)

    def note(self, name: str, text: str) -> None:
        """Leaves a short text for the scripts of this run's later generations."""
        self._connection.send(m.Note(name=name, text=text))

    def noted(self, name: str) -> str | None:
        notes: dict[str, str] = json.loads(os.environ.get(m.NOTES_VARIABLE, "{}"))
        return notes.get(name)

    def in_submitted_folder(self) -> bool:
        """Whether the script started with none of the files that the job has stored."""
        return os.environ.get(m.AS_SUBMITTED_VARIABLE) == "1"

    def start_over(self) -> None:
        """For a script that begins at step 0. Among the files of later steps, it waits here to be restarted."""
        if not self.in_submitted_folder():
            self._ask(m.StartOver())

    def attach(self, undo_set_up: bool = True) -> None:
        """Collective. From now on the script calls `due` after each step, so a notice needs no SIGTERM."""
        self.form_group()
        if undo_set_up:
            self.undo_set_up()
        self._connection.send(m.Attached(attached=True))

    def undo_set_up(self) -> None:
        """Collective. Puts back the stored files that a restarted script has changed, such as a CSV that it emptied.

        Only a process's first call does anything.
        """
        with files.following():
            self.gather(None)  # The node's other ranks may still be writing.
            self._ask(m.UndoSetUp())

    def form_group(self) -> None:
        """Collective. It is enough for `due` to check the replicas of a script that the job does not save for."""
        if int(os.environ["WORLD_SIZE"]) > 1:
            if not dist.is_initialized():
                raise UsageError(SEPARATE_COPIES)
            # On the CPU, so that asking does not wait for the GPU. Rank 0 may rightly be busy for hours.
            self._group = dist.new_group(backend="gloo", timeout=timedelta(days=7))

    def detach(self) -> None:
        self._group = None
        self._connection.send(m.Attached(attached=False))

    def due(self, step: int | None = None, loss: torch.Tensor | float | None = None) -> bool:
        """Collective. Whether to `save` now.

        After a step, give its number and this rank's loss. The model is then checked if any rank's loss is not finite,
        and otherwise after the second step and every hundredth.
        """
        flags = torch.tensor([self._asked, loss is not None and not math.isfinite(loss)], device="cpu")
        if self._group:
            dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
        self._agreed, alarmed = flags.tolist()
        if step is not None:
            self._steps += 1
            if alarmed or self._health.suspect or self._steps % COMPARE_EVERY == 2:
                self.check(step)
        return bool(self._agreed > self._served)

    def check(self, step: int) -> None:
        """Collective. Repairs the watched replicas if they differ, and fails the job if no sound one is left."""
        problem, repair = self._health.check(step, self._group)
        if problem:
            steps = [int(file.read_text()) for file in self._saves.glob(f"*/*/{_STEP_FILE}")]
            last = max(steps, default="the one it resumed from" if self.saves() else None)
            raise not_finite(problem, step, self.gather(last)[0])
        if repair:
            self.warn(repair)

    def saves(self) -> list[Path]:
        """The last save of each name."""
        return [last for name in sorted(self._saves.glob("*")) if (last := self.newest(name.name))]

    def newest(self, name: str) -> Path | None:
        """The last complete save of this name, with the files of all its ranks."""
        return max((self._saves / name).glob("*"), default=None)

    def load(self, name: str) -> dict[str, Any]:
        """Returns a new copy of the state that was last saved under this name, or {} if there is none."""
        folder = self.newest(name)
        files = [folder / each for each in _STATE_FILES] if folder else []
        return dict(adapter_state.load(next(filter(Path.exists, files)))) if folder else {}

    def save(
        self, name: str, step: int, state: Mapping[str, Any], texts: Mapping[str, str], final: bool = False
    ) -> None:
        """Collective, while attached. Saves rank 0's `state`, and its `texts` as files in the save's folder.

        If the job is to restart, this never returns. A model that fails `check` is never saved.
        """
        last = self.newest(name)
        folder = self._saves / name / f"{int(last.name) + 1 if last else 1:09d}"
        self.due()  # Also a barrier, so that nobody still looks at the last save.
        self.check(step)
        folder.mkdir(parents=True, exist_ok=True)
        began = time.monotonic()
        with waits.declared("waiting"):
            if os.environ["RANK"] == "0":
                (folder / _STATE_FILES[0]).write_bytes(adapter_state.dump(state, "The training state"))
                for file, text in {**texts, _STEP_FILE: str(step)}.items():
                    (folder / file).write_text(text)
        if last and os.environ["LOCAL_RANK"] == "0":
            shutil.rmtree(last, ignore_errors=True)
        metrics.flush()
        files.flush()
        self._served = self._agreed
        self._ask(m.Saved(step=step, request=self._agreed, seconds=time.monotonic() - began))

    @waits.declared("waiting")
    def _ask(self, question: m.Message) -> None:
        with self._connection.changed:
            answers = self._answers
            self._connection.send(question)
            self._connection.changed.wait_for(lambda: self._answers > answers)
