"""Records the settings that a script's set-up made, and compares them with a checkpoint's."""

from __future__ import annotations

import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from elastic_agent.checkpoint import tree
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.manifest import Layout
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.training.settings.schedule import PROGRESS, Inapplicable, Schedule, parts_of
from elastic_agent.training.settings.values import Path, differences, plain, with_value

_NUMBER = re.compile(r"(?<![\w.])\d*\.?\d+(?:[eE][-+]?\d+)?(?![\w.])")


class TrainingSettings:
    """Applies changed settings on a resume. Create it after the script's set-up, and before loading a checkpoint.

    `objects` may hold anything: the optimizers and their schedulers are picked out. `world_size` is the one that the
    set-up saw. `other` holds settings that take effect without help, such as the number of steps.
    """

    def __init__(
        self, objects: Mapping[str, Any], spec: JobSpec, world_size: int, other: Mapping[str, Any] | None = None
    ) -> None:
        self.changes: list[str] = []  # What the last `resume` changed, in words.
        self.notes: list[str] = []  # Sentences about settings that differed and kept the checkpoint's values.
        self.resubmitted = False  # Whether the last `resume` loaded what another submission had saved.
        self._schedules: dict[str, Schedule] = {}
        kinds = {}
        for name, optimizer in objects.items():
            if isinstance(optimizer, torch.optim.Optimizer):
                schedulers = _schedulers_of(optimizer, objects)
                self._schedules[name] = Schedule(optimizer, schedulers)
                kinds[name] = " and ".join(
                    type(part).__name__ for each in schedulers.values() for part in parts_of(each)
                )
        self._own: dict[str, Any] = {
            "revision": spec.revision or str(zlib.crc32(repr((spec.script, spec.args)).encode())),
            "numbers": _numbers_in(spec.args),
            "world_size": world_size,
            "kinds": kinds,
            "other": plain(dict(other or {})),
            "set_ups": {name: schedule.set_up for name, schedule in self._schedules.items()},
        }
        self._record = _encode(self._own)

    @property
    def revision(self) -> str:
        """An id that differs between two submissions if anything that the user gave differs."""
        return str(self._own["revision"])

    def record(self, finished: bool = False) -> str:
        """Returns the record to save with each checkpoint. `finished` means that no step will follow the checkpoint."""
        return _encode(_decode(self._record) | {"curves": self._curves()}) if finished else self._record

    def resume(self, record: str | None, earlier: JobSpec | None = None, world_size: int | None = None) -> None:
        """Applies the settings that differ from `record`. Call it after the optimizers and schedulers have loaded.

        A checkpoint from an older release has no record. `earlier` and `world_size` then describe the run that saved
        it.
        """
        old = _decode(record) if record else self._guess(earlier, world_size)
        self.changes, self.notes, self.resubmitted = [], [], old["revision"] != self._own["revision"]
        if not self.resubmitted:
            self._record = _encode({key: value for key, value in old.items() if key != "curves"})
            return
        new = self._without_derived(old)
        self.changes += [_phrase(*each) for each in differences(old["other"], new["other"])]
        for name in self._schedules.keys() & old["set_ups"].keys():
            self._apply(name, old, new)
        if "curves" in old:
            self.changes += [
                f"{path[1]} follows another curve" for path, _, _ in differences(old["curves"], self._curves())
            ]
        self.changes = list(dict.fromkeys(self.changes))
        self._record = _encode(new)

    def report(self) -> str | None:
        """Describes what the last `resume` changed or kept, for the job's log."""
        changes = [f"The job goes on with new settings: {'; '.join(self.changes)}."] if self.changes else []
        return " ".join(changes + self.notes) or None

    def refuse_if_changed(self, step: int, extendable: bool = True, stopped: bool = False) -> None:
        """Raises if settings have changed. Call it after `resume` when the job has finished and has no step left."""
        if self.changes:
            ended = "was ended by job.stop() or break" if stopped else "finished"
            longer = ", or give the job more steps" if extendable and not stopped else ""
            raise ElasticError(
                f"The job {ended} at step {step} and has no more steps to take, so its new settings would have no "
                f"effect: {'; '.join(self.changes)}. Train with them under a new --name{longer}. To begin at one of "
                "the job's checkpoints, add --from JOB@STEP to the new name, or --step STEP to this one."
            )

    def _apply(self, name: str, old: dict[str, Any], new: dict[str, Any]) -> None:
        schedule, before, now = self._schedules[name], old["set_ups"][name], new["set_ups"][name]
        same_kinds, rates = old["kinds"][name] == new["kinds"][name], schedule.rates()
        changes = [] if same_kinds else [f"the schedule of {name} is {new['kinds'][name] or 'gone'}"]
        changes += filter(None, (_setting(name, before, *each) for each in differences(before, now)))
        try:
            schedule.apply(before, now, same_kinds)
        except Inapplicable as error:
            raise ElasticError(
                f"The job cannot go on with its new settings ({'; '.join(changes) or 'the schedule'}), because "
                f"{error}. Undo the change, or start over under another --name."
            ) from error
        moved = [pair for pair in zip(rates, schedule.rates(), strict=True) if not math.isclose(*pair, rel_tol=1e-9)]
        self.changes += changes + [f"the next step's rate is {to:.6g}, not {was:.6g}" for was, to in moved[:1]]

    def _without_derived(self, old: dict[str, Any]) -> dict[str, Any]:
        """Returns this run's record, but with the old value of each setting that changed only with the world size."""
        new, then, now = self._own, old["world_size"], self._own["world_size"]
        typed = set(new["numbers"]) - set(old["numbers"])
        for part in ("set_ups", "other") if then != now else ():
            for path, before, after in differences(old[part], self._own[part]):
                if _follows(before, after, now / then) and not any(_follows(each, after, 1) for each in typed):
                    new = with_value(new, (part, *path), before) | {"world_size": then}
        # A value that the user typed shows up in several entries, such as a scheduler's copy of the rate, so all apply.
        if any(after in typed for _, _, after in differences(old["set_ups"], new["set_ups"]) if _is_number(after)):
            return self._own
        if new is not self._own:
            self.notes.append(
                f"Settings that changed in proportion to the number of workers, from {then} to {now}, keep the "
                "checkpoint's values."
            )
        return new

    def _guess(self, earlier: JobSpec | None, world_size: int | None) -> dict[str, Any]:
        """Reconstructs the record of a checkpoint that was saved without one."""
        old: dict[str, Any] = self._own | {
            "revision": None,
            "world_size": world_size or self._own["world_size"],
            "set_ups": {},
        }
        old["numbers"] = _numbers_in(earlier.args) if earlier else old["numbers"]
        for name, schedule in self._schedules.items():
            set_up = old["set_ups"][name] = schedule.guess_set_up()
            for group, rate in zip(set_up["groups"], schedule.rates(), strict=False):
                # With no scheduler, only the arguments tell a new rate from one that training has changed.
                if "initial_lr" not in group and group.get("lr") in set(self._own["numbers"]) - set(old["numbers"]):
                    group["lr"] = rate
        return old

    def _curves(self) -> dict[str, Any]:
        return {name: schedule.curves() for name, schedule in self._schedules.items()}


def _schedulers_of(optimizer: torch.optim.Optimizer, objects: Mapping[str, Any]) -> dict[str, Any]:
    """Finds the optimizer's outermost schedulers, including those from other libraries than torch."""
    found = {
        name: each
        for name, each in objects.items()
        if not isinstance(each, torch.optim.Optimizer | torch.nn.Module)
        and getattr(getattr(each, "optimizer", None), "param_groups", None) is optimizer.param_groups
    }
    inner = {id(part) for each in found.values() for part in list(parts_of(each))[1:]}
    return {name: each for name, each in found.items() if id(each) not in inner}


def _numbers_in(args: Iterable[str]) -> list[float]:
    return [float(number) for argument in args for number in _NUMBER.findall(argument)]


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _follows(before: Any, after: Any, ratio: float) -> bool:
    """Whether a value scaled with the world size: a rate by `ratio` or its root, or a rounded length by its inverse."""
    if isinstance(before, Counter) and isinstance(after, Counter) and len(before) == len(after):
        return all(_follows(*pair, ratio) for pair in zip(sorted(before), sorted(after), strict=True))
    if not (_is_number(before) and _is_number(after)):
        return False
    if any(math.isclose(after, before * ratio**power, rel_tol=1e-6) for power in (1, 0.5, -1)):
        return True
    return bool(ratio != 1 and min(before, after) >= 1 and math.isclose(after, before / ratio, rel_tol=0.1))


def _setting(optimizer: str, set_up: dict[str, Any], path: Path, before: Any, after: Any) -> str | None:
    """Describes one changed setting, or returns None for an entry that only repeats another."""
    if path[0] != "groups":
        return None if {*PROGRESS, "base_lrs", "end_step"} & set(path) else _phrase(path, before, after)
    if len(path) < 3 or (path[2] == "lr" and "initial_lr" in set_up["groups"][path[1]]):
        return None
    return _phrase((optimizer, "lr" if path[2] == "initial_lr" else path[2]), before, after)


def _phrase(path: Path, before: Any, after: Any) -> str:
    def shown(value: Any) -> str:
        return f"{value:.6g}" if type(value) is float else str(sorted(value) if isinstance(value, Counter) else value)

    names = [name for name in path if isinstance(name, str)]
    return f"{'.'.join(dict.fromkeys([names[0], names[-1].lstrip('_')]))} is {shown(after)}, not {shown(before)}"


def _encode(record: dict[str, Any]) -> str:
    return tree.split(record).layout.tree


def _decode(record: str) -> dict[str, Any]:
    return dict(tree.join(Layout(tree=record, tensors=()), []))
