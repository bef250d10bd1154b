"""Compares what the calm run and the disturbed run recorded at each step."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from elastic_agent.verify.records import FIRST, PAIR, REPLACEMENT, Moment, Reading, Variable, noise

Phase = Literal["set-up", "repeat", "restore", "loss", "resize", "ranks"]
Ignored = Callable[[str], bool]

_ROUNDINGS = 16
_BEST_SCORE = re.compile(r"best|lowest|highest", re.IGNORECASE)


@dataclass(frozen=True)
class Difference:
    """A value or file that differs between the runs. `detail` shows both values, if they are short."""

    name: str
    detail: str = ""


@dataclass(frozen=True)
class Divergence:
    """Where the runs first differ in what they train."""

    step: int
    phase: Phase
    differences: list[Difference]


@dataclass(frozen=True)
class LostVariable:
    """A variable that was reset when all nodes were lost. Unless `certain`, it may be only for display."""

    variable: Variable
    detail: str
    certain: bool


def first_divergence(calm: list[Moment], disturbed: list[Moment], ignored: Ignored) -> Divergence | None:
    expected = {(moment.step, moment.edge): moment for moment in calm}
    # A framework runs some steps with two workers and then with one. Check the latter first, as its mismatch says more.
    for moment in sorted(disturbed, key=lambda each: bool(each.framework) and each.node in PAIR):
        wanted, began = expected[moment.step, moment.edge], expected[moment.step, "start"]
        peer = next(each for each in disturbed if (each.step, each.edge) == (moment.step, moment.edge))
        # One worker sums in the calm run's order, so it must match exactly. So must a larger group at a step's start.
        slack = began if moment.world_size > 1 and moment.edge == "end" and not moment.bitwise else None
        checks: list[tuple[Phase, list[Difference]]] = [
            (_phase(moment, disturbed), [*_sums(wanted, moment), *_tracked(wanted, moment, slack)])
        ]
        if moment.world_size > 1 and not moment.framework:
            checks.append(("ranks", [*_tracked(peer, moment, None)]))
        for phase, differences in checks:
            if kept := [each for each in differences if not ignored(each.name)]:
                return Divergence(moment.step, phase, kept)
    return None


def lost_variables(calm: list[Moment], disturbed: list[Moment], ignored: Ignored) -> list[LostVariable]:
    """Finds the variables that agreed in both runs until all nodes were lost, and have differed ever since.

    This leaves out timers, and values that each step computes anew. A best score counts even if it agrees again, since
    in the first steps every score is the best so far.
    """
    after = [moment for moment in disturbed if moment.node == REPLACEMENT and moment.world_size == 1]
    ends = [moment for moment in after if moment.edge == "end"]
    if not ends:
        return []
    expected = {(moment.step, moment.edge): moment for moment in calm}

    def agrees(key: str, moment: Moment) -> bool:
        return _digest(moment, key) == _digest(expected[moment.step, moment.edge], key)

    fresh, last = after[0], ends[-1]
    before = [moment for moment in disturbed if moment.node == FIRST]
    roots = {variable.root for variable in fresh.variables.values()}
    lost: list[LostVariable] = []
    for key, variable in last.variables.items():
        wanted = expected[last.step, "end"].variables.get(key)
        if not wanted or variable.root not in roots or ignored(variable.name):
            continue
        if not all(agrees(key, moment) for moment in before) or agrees(key, fresh):
            continue
        start, had = fresh.variables.get(key), expected[fresh.step, fresh.edge].variables.get(key)
        if start and had and _is_best_score(start, had):
            lost.append(LostVariable(variable, _both(had.reading, start.reading), True))
        elif not any(agrees(key, each) for each in ends):
            counts = variable.kind == "integer" and len({_digest(moment, key) for moment in after}) > 1
            certain = counts or variable.kind in ("object", "generator", "tensor")
            if not any(_covers(earlier, variable, certain) for earlier in lost):
                lost.append(LostVariable(variable, _both(wanted.reading, variable.reading), certain))
    return lost


def dormant_state(calm: list[Moment], ignored: Ignored) -> list[Variable]:
    """Finds untracked schedulers and averaged models that have not changed yet, so no fault can show their loss."""
    return [
        variable
        for key, variable in calm[-1].variables.items()
        if variable.untracked and not ignored(variable.name) and len({_digest(moment, key) for moment in calm}) == 1
    ]


def unseeded_generators(calm: list[Moment], disturbed: list[Moment]) -> list[str]:
    return [
        variable.name
        for key, variable in disturbed[0].variables.items()
        if variable.kind == "generator" and _digest(calm[0], key) not in (None, variable.reading.digest)
    ]


def _is_best_score(start: Variable, had: Variable) -> bool:
    """Whether the variable looks like a best score, by its name or because it starts at infinity."""
    named = _BEST_SCORE.search(start.name) and start.type != "str" and had.reading.shown
    return bool(named) or start.reading.shown in ("inf", "-inf")


def _phase(moment: Moment, disturbed: list[Moment]) -> Phase:
    if moment.node == FIRST:
        return "set-up" if moment is disturbed[0] else "repeat"
    if moment.world_size > 1:
        return "resize"
    # A framework's step is first recorded after its backward pass, when the script's own code has run too.
    first = not moment.framework and moment is next(each for each in disturbed if each.node == REPLACEMENT)
    return "restore" if first else "loss"


def _sums(calm: Moment, moment: Moment) -> Iterator[Difference]:
    """Compares the loss and the gradients. Losses are summed in a fixed order, so they match at any world size."""
    if repr(calm.loss) != repr(moment.loss):
        yield Difference("the loss", f"{calm.loss} against {moment.loss}")
    for gap in moment.gaps:
        if gap.size > gap.allowed:
            yield Difference(gap.name, f"by {gap.size:.1e} of its size" if math.isfinite(gap.size) else "")


def _tracked(calm: Moment, moment: Moment, began: Moment | None) -> Iterator[Difference]:
    for name in calm.tracked | moment.tracked:
        wanted, found = calm.tracked.get(name), moment.tracked.get(name)
        if not (wanted and found):
            yield Difference(name, "only one has it")
        elif wanted.digest != found.digest and not (began and _near(wanted, found, began.tracked.get(name))):
            yield Difference(name, _both(wanted, found))


def _near(calm: Reading, found: Reading, before: Reading | None) -> bool:
    """Whether two readings differ only by rounding, as after a sum over workers such as a sharded gradient's norm.

    A tensor's tolerance is a fraction of what the step changed, since a whole update is tiny beside a weight.
    """
    if not calm.samples or len(calm.samples) != len(found.samples):
        return False
    moved = len(calm.samples) > 1 and before and len(before.samples) == len(calm.samples)
    zero = (0.0,) * len(calm.samples)
    change = _farthest(calm.samples, before.samples if moved and before else zero)
    slack = noise(calm.epsilon) * change + _ROUNDINGS * calm.epsilon * _farthest(calm.samples, zero)
    pairs = zip(calm.samples, found.samples, strict=True)
    return all(repr(one) == repr(other) or abs(one - other) <= slack for one, other in pairs)


def _farthest(these: tuple[float, ...], those: tuple[float, ...]) -> float:
    distances = (abs(one - other) for one, other in zip(these, those, strict=True))
    return max(filter(math.isfinite, distances), default=0.0)


def _digest(moment: Moment, key: str) -> str | None:
    return moment.variables[key].reading.digest if key in moment.variables else None


def _both(calm: Reading, found: Reading) -> str:
    return f"{calm.shown} against {found.shown}" if calm.shown and found.shown else ""


def _covers(earlier: LostVariable, variable: Variable, certain: bool) -> bool:
    """Whether an earlier finding stands for this variable too: as its holder, or as another tensor of one average."""
    named = earlier.variable
    inside = variable.name.startswith((f"{named.name}.", f"{named.name}["))
    alike = named.root == variable.root and named.type == variable.type != "int"
    return (inside or alike) and (earlier.certain or not certain)
