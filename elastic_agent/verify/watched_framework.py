"""Records the steps of a Lightning, Trainer or Accelerate script for `verify`. A step is a call of `optimizer.step`.

Such a script may resume from its own save or from zero, so a new process finds its place by its weights.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from elastic_agent.data import generators
from elastic_agent.integrations.in_place import obstacles
from elastic_agent.integrations.patching import Call, Framework
from elastic_agent.parallel import determinism
from elastic_agent.recovery import restart_client
from elastic_agent.verify import readings, records, sums
from elastic_agent.verify.recorder import Recorder, wait_to_be_killed
from elastic_agent.verify.records import Edge, Gap, Reading
from elastic_agent.verify.variables import Variables

_CALLBACKS = {"Callback", "TrainerCallback"}
_STEPS_TO_SAVE = 3


class WatchedFramework:
    def __init__(self, recorder: Recorder, refuse: Callable[[], None]) -> None:
        self._recorder, self._orders, self._refuse = recorder, recorder.orders, refuse
        self._framework = ""
        self._stop: Callable[[], None] | None = None
        self._objects: dict[str, Any] = {}
        self._callbacks: list[Any] = []
        self._step: int | None = None
        self._first = self._depth = 0
        self._attached = self._wants_save = self._saved = False
        self._random: Reading | None = None
        self._hooks = register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after)
        patches: dict[str, Call] = {"watch": self._watch, "attach": self._attach, "due": self._due, "save": self._save}
        Framework(restart_client.__name__, "").install(
            {f":RestartClient.{name}": each for name, each in patches.items()}
        )
        # What is tried is a restart from a checkpoint, which restores the state that a new worker would be sent.
        Framework(obstacles.__name__, "").install({":obstacle": lambda *_: ""})

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin(self, framework: str, stop: Callable[[], None] | None) -> None:
        """`stop` makes the framework leave its loop. If it is None, the script is ended after the last step."""
        self._framework, self._stop = framework, stop
        determinism.choose_repeatable_kernels(warn_only=True)

    def _watch(self, watch: Call, job: Any, objects: dict[str, Any], *args: Any, **options: Any) -> None:
        self._objects = objects
        watch(job, objects, *args, **options)

    def _attach(self, attach: Call, job: Any, *args: Any, **options: Any) -> None:
        self._attached = True
        attach(job, *args, **options)

    def _due(self, due: Call, *args: Any, **options: Any) -> bool:
        return bool(due(*args, **options)) or self._wants_save

    def _save(self, save: Call, job: Any, *args: Any, **options: Any) -> None:
        save(job, *args, **options)
        job.wait_for_commit()  # The total loss that follows must find the checkpoint in storage.
        self._saved, self._wants_save = self._wants_save or self._saved, False

    def _before(self, optimizer: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Records a step's start once its gradient exists. Lightning computes that inside `step`, in a closure."""
        self._depth += 1
        if not self._framework:
            self._refuse()
        if self._depth > 1:  # One optimizer wraps another.
            return None
        closure, once = options.get("closure") or (args[1] if len(args) > 1 else None), [self._start]
        if closure is None:
            return self._start(optimizer)

        def watched() -> Any:
            loss = closure()
            if once:
                once.pop()(optimizer)
            return loss

        return (args, options | {"closure": watched}) if len(args) < 2 else ((args[0], watched, *args[2:]), options)

    def _start(self, optimizer: Any) -> None:
        orders, node = self._orders, self._recorder.node
        modules, tracked = self._read_for_step(optimizer)
        if self._step is None:
            self._step = self._first = 0 if node == records.FIRST else self._place(tracked)
            self._callbacks = list(filter(_is_callback, gc.get_objects()))
        step = self._step
        if step >= orders.steps:
            if not self._stop:
                self._end_the_script()
            return
        if node == records.FIRST and orders.lose_at and step >= orders.lose_at and not self._may_yet_save(step):
            self._recorder.mark(records.HELD, "saved" if self._saved else "")
            wait_to_be_killed()
        gaps: tuple[Gap, ...] = ()
        if orders.calm:
            sums.store(modules, Path(orders.sums, f"{step}.pt"))
        else:
            gaps = sums.adopt(modules, Path(orders.sums, f"{step}.pt"), 0, _world_size())
        # Two workers draw other numbers than one, so their gradient is compared only if the step has drawn none.
        if _world_size() > 1 and self._random != readings.read_sample(generators.get_state()):
            gaps = ()
        self._record("start", tracked, gaps)

    def _may_yet_save(self, step: int) -> bool:
        """Returns whether to wait for a checkpoint. An adapter may decline to save, so the wait has a limit."""
        last = min((self._orders.lose_at or 0) + _STEPS_TO_SAVE, self._orders.steps - 1)
        return self._attached and not self._saved and step < last

    def _after(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth or self._step is None:
            return
        orders, node = self._orders, self._recorder.node
        if self._step < orders.steps and _world_size() == 1:
            modules = {name: each for name, each in self._objects.items() if isinstance(each, torch.nn.Module)}
            self._record("end", readings.read_tracked(modules))
        self._step += 1
        self._random = readings.read_sample(generators.get_state())
        # A schedule that depends on the workers shows in the second step's rate.
        if node in records.PAIR and self._step in (self._first + 2, orders.steps):
            if os.environ["RANK"] == "0":
                self._recorder.mark(records.RESIZED)
            wait_to_be_killed()
        if node == records.FIRST and self._step == orders.lose_at:
            self._wants_save = self._attached
        if self._step >= orders.asked and self._stop:
            self._stop()

    def _read_for_step(self, optimizer: Any) -> tuple[dict[str, torch.nn.Module], dict[str, Reading]]:
        """Returns what this optimizer trains, as one module, and the readings of that and of the optimizer."""
        modules = ((root, each) for root, each in self._objects.items() if isinstance(each, torch.nn.Module))
        names = {parameter: name for root, each in modules for name, parameter in each.named_parameters(root)}
        held = [each for group in optimizer.param_groups for each in group["params"]]
        weights = {names.get(each, f"model.{at}"): readings.read(each) for at, each in enumerate(held)}
        return {"model": torch.nn.ParameterList(held)}, weights | readings.read_tracked({"optimizer": optimizer})

    def _place(self, tracked: dict[str, Reading]) -> int:
        """Returns the calm run's step that began most like this one. A tie goes to the one nearest the total loss."""
        calm = records.read_moments(Path(self._orders.calm_folder))
        likeness = {
            each.step: sum(each.tracked.get(name) == reading for name, reading in tracked.items())
            for each in calm
            if each.edge == "start"
        }
        return max(likeness, key=lambda step: (likeness[step], -abs(step - (self._orders.lose_at or 0))))

    def _record(self, edge: Edge, tracked: dict[str, Reading], gaps: tuple[Gap, ...] = ()) -> None:
        assert self._step is not None
        if os.environ["RANK"] == "0":
            reader = Variables(self._recorder.code, self._objects.values(), [*self._objects.values(), *self._callbacks])
            self._recorder.record(
                self._step,
                edge,
                world_size=_world_size(),
                most_workers=2,
                framework=self._framework,
                tracked=tracked,
                variables=reader.read() if _world_size() == 1 else {},
                gaps=gaps,
            )

    def _end_the_script(self) -> None:
        if job := restart_client.current():
            job.last_checks.clear()
        raise SystemExit(0)


def _world_size() -> int:
    return int(os.environ["WORLD_SIZE"])


def _is_callback(value: object) -> bool:
    """A script's callbacks hold state, although often no variable of the script holds them."""
    return any(kind.__name__ in _CALLBACKS for kind in type(value).__mro__)
