"""Puts the findings of `verify` into words, with a remedy for each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from elastic_agent.verify.comparison import Difference, Divergence, LostVariable, Phase
from elastic_agent.verify.records import Kind, Orders, Variable

_MOST_LISTED = 6
_SEEDING = "the global generators of torch, NumPy or Python, which are seeded by position"
_WHEN: dict[Phase, str] = {
    "set-up": "before it began, with no fault yet",
    "repeat": "with no fault yet",
    "restore": "before it began, as restored after the total loss",
    "loss": "after the total loss",
    "resize": "after the resize from 1 worker to 2",
    "ranks": "between the 2 workers after the resize",
}
_REMEDIES: dict[Phase, str] = {
    "set-up": "The set-up is random. Call elastic_agent.init() before building the model and the data, draw from the "
    "global generators, and sort any set before you use its order.",
    "repeat": f"The script does not repeat itself. Draw random numbers from {_SEEDING}, and not from the clock, the "
    "system or the order of a set. Make the data after elastic_agent.init().",
    "restore": "load_state_dict() does not bring back all that state_dict() gives. Make it do so.",
    "loss": "Something that changes from step to step is not tracked. Give it to job.track(), or compute it from "
    "step.index.",
    "resize": "The step depends on the workers. Keep job.rank and job.world_size out of the loss and the learning "
    "rate, and change no state but buffers in the inner loop, since each worker runs only its own micro-batches.",
    "ranks": "Change tracked state alike on every rank, and only outside the inner loop.",
}
_EXACT = "The job is bitwise, so it was compared to the bit, with no tolerance."
_TRACK = "Keep it in an object with state_dict() and load_state_dict(), and give that to job.track()."
_LOST_REMEDIES: dict[Kind, str] = {
    "object": "Give it to job.track().",
    "generator": f"Draw from {_SEEDING}.",
    "tensor": _TRACK,
    "integer": "Compute it from step.index, or keep it in a tracked object.",
    "other": _TRACK,
}
# Where a script under each framework should keep a value so that it is saved.
_KEEP_IN = {
    "Lightning": "Keep it in an attribute of the module or of a callback.",
    "the Trainer": "Keep it in a buffer, or in an attribute of a callback.",
    "Accelerate": "Keep it in elastic_agent.state(), or give it to accelerator.register_for_checkpointing().",
}
_FRAMEWORK_REMEDIES: dict[Phase, str] = {
    "set-up": "The set-up or the first step is random. Seed every generator, and sort a set before using its order.",
    "repeat": "The script does not repeat itself. Draw no random numbers from the clock, the system or a set's order.",
    "loss": "Something that changes from step to step is not saved, or a loader's processes draw random numbers. {}",
    "resize": "The step depends on the workers. Keep the world size out of the loss and the schedule, and have the "
    "loss be a mean over the samples, or call elastic_agent.exact().",
}


@dataclass(frozen=True)
class VerifyReport:
    """The result of comparing the two runs.

    `failure` says how the disturbed run ended early, and `gap` how far its gradients were from the calm run's. `files`
    is None if the files were not compared.
    """

    orders: Orders
    divergence: Divergence | None
    lost: list[LostVariable]
    dormant: list[Variable]
    unseeded: list[str]
    failure: str | None
    gap: float
    files: list[Difference] | None
    resumed_at: int
    bitwise: bool

    @property
    def matches(self) -> bool:
        lost = any(each.certain for each in self.lost)
        return not (self.divergence or self.failure or self.dormant or lost or self.files)

    def text(self) -> str:
        lines = [*(self._match() if self.matches else self._mismatch())]
        return "\n".join(lines + [_EXACT] * self.bitwise)

    def _match(self) -> Iterator[str]:
        steps = self.orders.steps
        if self.orders.grow_at is None:
            yield f"Match: {steps} steps are the same through a total loss."
        else:
            yield f"Match: {steps} steps are the same through a total loss and a resize."
        if self.files is not None:
            yield "The files that the two runs saved are the same."
        if self.resumed_at < (self.orders.lose_at or 0):
            yield f"After the total loss the script went back to step {self.resumed_at}, which is right but slow."
        if self.gap:
            yield f"Rounding moved the gradient by {self.gap:.1e} of its size at most."
        yield from self._doubts()

    def _mismatch(self) -> Iterator[str]:
        divergence, keep = self.divergence, _KEEP_IN.get(self.orders.framework)
        blamed = divergence is not None and divergence.phase in ("restore", "loss")
        causes = [each for each in self.lost if each.certain] or (self.lost if blamed else [])
        if divergence:
            yield f"Mismatch at step {divergence.step}, {_WHEN[divergence.phase]}:"
            yield from _listed([_line(each) for each in _one_of_each(divergence.differences)])
            if divergence.phase in ("set-up", "repeat") and self.unseeded:
                yield f"No seed is given to {', '.join(self.unseeded)}."
            if not (divergence.phase == "loss" and causes):
                yield _FRAMEWORK_REMEDIES[divergence.phase].format(keep) if keep else _REMEDIES[divergence.phase]
        if causes:
            also = "Also, the" if divergence and not blamed else "The"
            opening = f"{also} total loss" if divergence else f"Mismatch at step {self.orders.lose_at}. The total loss"
            yield f"{opening} reset what is not tracked:"
            yield from _listed([f"{_describe(each)}. {keep or _LOST_REMEDIES[each.variable.kind]}" for each in causes])
            if not blamed:
                yield "If one of these is only for display, pass --ignore with its name."
        if self.dormant:
            opening = "A" if divergence or causes else "Mismatch to come. A"
            yield f"{opening} restart would reset these, which are not tracked and have not changed yet:"
            yield from _listed([f"{each.name} ({each.type}). {_LOST_REMEDIES['object']}" for each in self.dormant])
        earlier = divergence or causes or self.dormant
        if self.files:
            yield f"{'Also,' if earlier else 'Mismatch:'} the two runs saved different files:"
            yield from _listed([_line(each) for each in self.files])
            yield "If one of them may differ, pass --ignore with its path."
        if causes != self.lost:
            yield from self._doubts()
        if self.failure:
            yield f"{'Also,' if earlier else 'Mismatch:'} the disturbed run {self.failure}"

    def _doubts(self) -> Iterator[str]:
        if doubts := [_describe(each) for each in self.lost if not each.certain]:
            yield "A restart resets these too. That is harmless if they are only for display:"
            yield from _listed(doubts)


def _one_of_each(differences: list[Difference]) -> list[Difference]:
    """Keeps one difference for each tracked object, preferring one that shows its values."""
    groups: dict[str, list[Difference]] = {}
    for each in differences:
        groups.setdefault(each.name.partition(".")[0], []).append(each)
    chosen = []
    for group in groups.values():
        first = next((each for each in group if each.detail), group[0])
        more = f"and {len(group) - 1} more of its values" if len(group) > 1 else ""
        chosen.append(Difference(first.name, ", ".join(filter(None, [first.detail, more]))))
    return chosen


def _line(difference: Difference) -> str:
    return f"{difference.name} ({difference.detail})" if difference.detail else difference.name


def _describe(lost: LostVariable) -> str:
    return _line(Difference(lost.variable.name, lost.detail or lost.variable.type))


def _listed(lines: list[str]) -> Iterator[str]:
    yield from (f"  {line}" for line in lines[:_MOST_LISTED])
    if len(lines) > _MOST_LISTED:
        yield f"  and {len(lines) - _MOST_LISTED} more"
