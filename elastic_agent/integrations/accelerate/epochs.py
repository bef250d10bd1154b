"""Checkpoints and resumes an Accelerate loop that is written as `for epoch in elastic_agent.epochs(n)`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.nn.modules.module import register_module_forward_pre_hook

from elastic_agent.integrations.accelerate import carried, topology, training_state, values
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import restart_client
from elastic_agent.training import changes

if TYPE_CHECKING:
    from elastic_agent.integrations.accelerate.loop import AccelerateLoop

begun = 0  # The number of calls of `epochs` so far. Each call saves under a name of its own.
_ROOT = re.compile(r"[.[]")
_COUNT = "Count the steps in elastic_agent.state()"


def next_save() -> dict[str, Any]:
    """Returns the state that was saved for the next call of `epochs`, or {} if there is none."""
    job = restart_client.current()
    return job.load(f"loop-{begun}") if job else {}


class Epochs:
    """One call of `epochs`. It saves between epochs, and between steps if the rest of the epoch can run on its own."""

    def __init__(self, job: restart_client.RestartClient, loop: AccelerateLoop, count: int) -> None:
        global begun
        self._saved, number, begun = next_save(), begun, begun + 1
        self._job, self._loop, self._count = job, loop, count
        self._parts, self._lines = self._present(), carried.Line.running()
        models, optimizers, schedulers, _ = self._parts
        unsaved = tuple(each for line in self._lines[:1] for each in line.temporaries())
        self.state = training_state.TrainingState(
            job, "loop", number, loop.accelerator, loop.feed, models, optimizers, schedulers, {}, unsaved
        )
        self._epoch, self._checked, self._first_step = 0, loop.step, loop.step
        self._entered_at = self._opened_at = loop.step
        self._opening: dict[str, Any] = {}  # The script's numbers and random state at the start of this epoch.
        self._integers = self._last_integers = values.integers()
        self._passes = 0  # The earlier passes over the training loader in this epoch that took a step.
        self._in_pass = self._resuming = self._resumed = self._uneven = self._refused = False
        self._spans: bool | None = None  # Whether a pass goes on into the next epoch. None until that is seen.
        self._top: changes.ChangedState | None = None  # Follows the variables that the top of this epoch has made.
        self._obstacle: str | None = None  # Why this epoch cannot be saved in its middle.
        self._counts: list[str] = []

    def run(self) -> Iterator[int]:
        loop, job = self._loop, self._job
        loop.epochs = self
        self.state.attach(self._saved, mid_epoch=bool(self._saved.get("opening")))
        # The script may leave the loop without coming back for another batch.
        job.last_checks += [job.detach, lambda: job.check(loop.step)]
        try:
            first = self._restore() if self._saved else 0
            for epoch in range(first, self._count):
                if not self._resuming:
                    self._opening = {"values": values.numbers(), "random": self.state.random_state()}
                    self._opened_at = loop.step
                self._epoch, self._passes, self._in_pass = epoch, 0, False
                self._top, self._obstacle, self._refused = None, None, False
                with register_module_forward_pre_hook(self._note_forward) as self._hook:
                    yield epoch
                self._end_epoch()
        finally:
            loop.epochs = None
            job.detach()

    def _note_forward(self, *_: object) -> None:
        self._hook.remove()
        self._obstacle = "the top of each epoch runs a model, and would get a later step's weights. Do that at the end"

    def _restore(self) -> int:
        loop, saved = self._loop, self._saved
        (loop.passes, loop.done), loop.trained = saved["position"], False
        loop.step = self._checked = self._entered_at = saved["step"]
        loop.accelerator.project_configuration.iteration = saved["checkpoints"]
        self._first_step, self._spans = saved.get("first_step", 0), saved.get("spans")
        self._uneven = saved.get("uneven", False)
        if "epoch" not in saved:  # Older releases counted only passes, and saved a finished loop's last pass.
            loop.passes += saved["finished"]
            self._job.warn(
                f"The save of step {loop.step} is from a release with no elastic_agent.state(). Step counters are "
                "set from it, and other values begin as the script gives them: "
                f"{', '.join(f'{name}={value}' for (_, name), value in values.integers().items()) or 'no counters'}."
            )
        epoch = saved.get("epoch", loop.passes)
        self._resuming = self._resumed = bool(saved.get("opening", "epoch" not in saved and loop.done))
        self.state.restore("opening" if self._resuming else "now")
        self._integers = saved.get("integers", values.integers())
        if self._resuming:
            # The code at the top of the epoch runs again, so it gets the numbers that it had the first time.
            self._opening = {"values": saved.get("opening", []), "random": self.state.random_state()}
            self._opened_at = saved.get("opened_at", loop.step)
            values.unpack(self._opening["values"], loop.accelerator.device)
        followed = saved["finished"] and self.state.followed
        if followed and self._count != epoch:
            self.state.settings.changes.append(f"the epochs are {self._count}, not {epoch}")
        if followed or epoch >= self._count:
            self.state.refuse_if_changed(saved)
        return int(epoch)

    def begin_pass(self) -> int | None:
        """Returns the round of batches to go on from, or None if the script has trained in the present pass."""
        loop, trained = self._loop, self._loop.step > self._entered_at
        if loop.trained:
            self._passes += self._in_pass
            self._spans = False if loop.open else self._spans
            self._uneven |= not loop.prepared.end_of_dataloader
        self._in_pass = True
        self._hook.remove()
        if self._resuming and not trained:
            self.state.resume_epoch()
        self._top = None
        return None if loop.trained else loop.done

    def before_batch(self) -> None:
        """At a pass's first batch, notes the script's loops that draw the batches, and their variables."""
        self._hook.remove()
        if not self._top:
            own, outer = self._lines[:1], self._lines[1:]
            inner = [line for line in carried.Line.running() if line.loop not in [each.loop for each in self._lines]]
            self._counts = [count for line in inner if (count := line.count())]
            # With a generator around `epochs`, the batches go to its caller's loop.
            drawing = [*inner, *(line for line in outer if own[0].yields)]
            unsaved = [name for line in drawing for name in line.temporaries()]
            self._top = self.state.changes.of_newer_variables([*self._job.spec.ignore, *unsaved])

    def after_batch(self, ends_step: bool, last: bool) -> None:
        loop = self._loop
        if not self._in_pass:
            self._spans = self._uneven = True
        if not ends_step and values.integers() != self._last_integers and loop.step > self._opened_at:
            loop.accumulation.regular = False  # The script counts batches, so a step must keep their number.
        self._last_integers = values.integers()
        # A resume after the last batch would run the script's code for the end of the epoch with no batch before it.
        if loop.stepped and self._due() and self._in_pass and not self._passes and not last:
            self._save(mid_epoch=True)
        if last:
            self._top = None  # Otherwise it would keep the tensors of a function that has returned.

    def _end_epoch(self) -> None:
        loop, finished = self._loop, self._epoch + 1 == self._count
        cut = loop.trained and not loop.prepared.end_of_dataloader
        self._uneven |= cut
        if self._resumed and cut and not self._job.gather(self._counted(self.state.changes.read()[0]))[0]:
            raise UsageError(
                f"Epoch {self._epoch} was resumed in its middle, and the script then ended it before its loader did, "
                f"so a count of the script's has started again. {_COUNT}, and submit under a new --name."
            )
        self._resuming = self._resumed = False
        self._epoch += 1
        if finished and (read := self._read_after()):
            # A restart from a checkpoint made now would run no epoch, and so would not set those variables.
            self.state.stop_saving(
                f"the code after the loop reads {', '.join(read)}. Keep that in elastic_agent.state()"
            )
        # Gradients that wait for a step are not saved, and an unfinished pass may or may not go on.
        whole = (loop.stepped or not loop.trained) and not (loop.open and self._spans is None)
        if (self._due() and whole) or finished:
            self._save(mid_epoch=False, finished=finished)

    def _read_after(self) -> list[str]:
        names = {name for line in self._lines[:1] for name in line.read_after()}
        return sorted(name for name in names if not self.state.changes.follows(name))

    def _due(self) -> bool:
        """Collective. Returns whether the driver has asked for a checkpoint."""
        step = self._loop.step
        if step == self._checked:
            return self._job.due()
        self._checked = step
        if step == self._entered_at + 2:  # The user should hear of a problem long before the first checkpoint.
            self._review()
            if not self._saved:
                self._loop.restarts.warn_of_larger_batches(self._regular())
        return self._job.due(step, self._loop.probe())

    def _review(self) -> bool:
        """Collective. Stops saving if a checkpoint would lack something. Returns whether a saved value counts steps."""
        saved, lost = self.state.changes.read()
        # A loop that draws from this one through a generator counts right only if it begins at a saved number.
        declared = {name for _, name in values.integers()}
        counts = {name: bool(line.header & declared) for line in self._lines[1:] for name in line.targets}
        used = carried.that_matter(lost)
        needed = [name for name in lost if not counts.get(name.partition(" in ")[0], name not in used)]
        self.state.stop_if_lost(needed)
        if count := next((line.count() for line in self._lines[:1] if "epochs" in line.header), None):
            self.state.stop_saving(f"a restart would reset {count}. Use the epoch's number in its place")
        if topology.averages_now_and_then():
            self._job.watch({})
            self.state.stop_saving("its replicas differ between the rounds of LocalSGD")
        if any(list(map(id, a)) != list(map(id, b)) for a, b in zip(self._parts, self._present(), strict=True)):
            self.state.stop_saving("it makes a model, optimizer or scheduler inside the loop. Make them before it")
        return bool(self._job.gather(self._counted(saved))[0])

    def _mid_epoch_obstacle(self, counted: bool) -> str | None:
        """Returns why the rest of this pass could not be run on its own, or None if it could."""
        assert self._top
        changed = {_ROOT.split(name)[0] for found in (*self._top.read(), self._top.generators) for name in found}
        counts = [name for name in self._counts if name not in self._job.spec.ignore]
        if names := [*counts, *carried.that_matter(sorted(changed))]:
            return f"{', '.join(names)} would start again in the middle of one. Keep that in elastic_agent.state()"
        return f"its epochs are cut short. {_COUNT}" if self._uneven and not counted else None

    def _counted(self, saved: dict[str, Any]) -> bool:
        """Returns whether a saved integer has gone up at least once for each of this epoch's steps."""
        rises = [now - self._integers.get(key, now) for key, now in values.integers().items()]
        return max([0, *rises, *self.state.changes.counts(saved)]) >= max(self._loop.step - self._opened_at, 1)

    def _present(self) -> tuple[list[Any], ...]:
        loop = self._loop
        return loop.models(), [*loop.accelerator._optimizers], loop.schedulers(), [*loop.accelerator._custom_objects]

    def _regular(self) -> bool:
        return self._loop.driven or (self._loop.accumulation.regular and self._loop.feed.terms.accumulation > 1)

    def _save(self, mid_epoch: bool, finished: bool = False) -> None:
        loop = self._loop
        if not self.state.saving or (mid_epoch and self._refused):
            return
        counted = self._review()
        if not self.state.saving:
            return
        if mid_epoch and (obstacle := self._job.gather(self._obstacle or self._mid_epoch_obstacle(counted))[0]):
            self._refused = True
            self._job.warn(f"The loop is saved only between epochs, since {obstacle}.")
            return
        goes_on = mid_epoch or not loop.trained or (loop.open and self._spans)
        random = {"now": self.state.random_state()} | ({"opening": self._opening["random"]} if mid_epoch else {})
        self.state.save(
            random,
            texts={},
            finished=finished,
            step=loop.step,
            first_step=self._first_step,
            epoch=self._epoch,
            position=(loop.passes, loop.done) if goes_on else (loop.passes + 1, 0),
            opening=(self._opening["values"] or [{}]) if mid_epoch else None,
            opened_at=self._opened_at,
            integers=self._integers,
            spans=self._spans,
            uneven=self._uneven,
            regular=self._regular(),
            checkpoints=loop.accelerator.project_configuration.iteration,
        )
