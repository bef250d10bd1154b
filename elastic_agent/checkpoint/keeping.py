"""Says which of a job's checkpoints stay and why, deletes the others, and finds the one that a user names."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection

from elastic_agent.checkpoint import catalog
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError
from elastic_agent.protocol.manifest import KEPT, CheckpointId
from elastic_agent.protocol.spec import StepChoice
from elastic_agent.storage import Storage
from elastic_agent.storage.fence import Fence, read_fence

_MOST_NAMED = 20


def reasons(storage: Storage, keep: int) -> dict[CheckpointId, list[str]]:
    """Maps each checkpoint that stays to the reasons why."""
    return _reasons(storage, catalog.attempts(storage), read_fence(storage), keep)


def prune(storage: Storage, keep: int = KEPT, in_use: Collection[CheckpointId | None] = ()) -> None:
    """Deletes what has no reason to stay. Folders newer than every checkpoint stay, since they may be uploading."""
    attempts = catalog.attempts(storage)
    kept = _reasons(storage, attempts, read_fence(storage), keep)
    if newest := next((each for each, why in kept.items() if "newest" in why), None):
        gone = [each for each in attempts if each not in kept and each not in in_use and each.order < newest.order]
        for checkpoint in gone:
            catalog.delete(storage, [*itertools.filterfalse(catalog.is_shared, attempts[checkpoint])])
        _prune_shared(storage, gone, {key for each in gone for key in attempts[each] if catalog.is_shared(key)})


def _prune_shared(storage: Storage, gone: list[CheckpointId], unclaimed: set[str]) -> None:
    """Deletes the frozen rows in the folders of deleted checkpoints, unless another attempt needs them."""
    # This listing follows the deletion of the manifests, so it shows the pin of any rank that has relied on one.
    attempts = catalog.attempts(storage) if unclaimed else {}
    for checkpoint in sorted(attempts.keys() - gone, key=lambda each: each.order, reverse=True):
        if unclaimed:
            needed = catalog.needed_by(storage, checkpoint, attempts[checkpoint])
            unclaimed = {key for key in unclaimed if catalog.marked_by(key) not in needed}
    if unclaimed:
        storage.delete(sorted(unclaimed))


def has_best(storage: Storage) -> bool:
    return _best(storage, catalog.committed(storage)) is not None


def choose(storage: Storage, name: str, step: StepChoice | None, option: str = "--step") -> CheckpointId:
    """Finds a checkpoint. One on the job's line comes before one of the same step that the job has gone back from."""
    attempts, fence = catalog.attempts(storage), read_fence(storage)
    whole = catalog.whole(attempts, fence)
    if not (line := [each for each in whole if not fence.abandons(each)]):
        raise ElasticError(
            f"Job {name} has no checkpoint for {option} in {storage.url}. Check the name and --storage. "
            "A job has none before its first save, or if its script saves for itself."
        )
    if step == "best":
        found = _best(storage, line)
    else:
        found = next((c for c in (*line, *whole) if step in (None, c.step, f"{c.step}-run{c.run}")), None)
    if found:
        return found
    steps = sorted({each.step for each in whole})
    named = "..., " * (len(steps) > _MOST_NAMED) + ", ".join(map(str, steps[-_MOST_NAMED:]))
    cause = f"no checkpoint at step {step}"
    if step == "best":
        cause = "no best checkpoint, which takes job.keep_best(METRIC) and a finite value of METRIC in job.log()"
    raise ElasticError(f"Job {name} has {cause}. Give {option} one of: {named}.")


def _reasons(
    storage: Storage, attempts: dict[CheckpointId, list[str]], fence: Fence, keep: int
) -> dict[CheckpointId, list[str]]:
    whole = catalog.whole(attempts, fence)
    line = [each for each in whole if not fence.abandons(each)]
    found: dict[CheckpointId, list[str]] = defaultdict(list)
    milestones = {each for each in line if catalog.key_of(each, catalog.MILESTONE) in attempts[each]}
    repeated = {  # A milestone is saved again after a loss, and at the end of the loop.
        older
        for newer, older in itertools.pairwise(line)
        if {newer, older} <= milestones and newer.step == older.step and not older.final
        if catalog.looks_sound(storage, newer, attempts)
    }
    for each in itertools.filterfalse(repeated.__contains__, line):
        if keep and catalog.looks_sound(storage, each, attempts):
            found[each].append("newest")
            keep -= 1
        if each in milestones:
            found[each].append("--keep-every")
    if best := _best(storage, [each for each in line if catalog.key_of(each, catalog.DAMAGED) not in attempts[each]]):
        found[best].append("best")
    for going_back in fence.goings_back:
        for each in set(going_back.held).intersection(whole):
            if not found[each]:
                found[each].append(f"run {going_back.run} went back to step {going_back.to.step}")
    kept = [each for each, why in found.items() if why]
    for end in (each for each in whole if each.final and each not in kept):
        if any(end in _loop_ends(storage, each) for each in kept if each.order > end.order):
            found[end].append("a later loop begins here")
    return found


def _loop_ends(storage: Storage, checkpoint: CheckpointId) -> tuple[CheckpointId, ...]:
    with contextlib.suppress(DamagedCheckpoint):
        return catalog.read_manifest(storage, checkpoint).marks.loop_ends
    return ()


def _best(storage: Storage, line: list[CheckpointId]) -> CheckpointId | None:
    """The newest manifest names the best step so far. The first checkpoint of that step is the one that was scored."""
    for newest in line:
        with contextlib.suppress(DamagedCheckpoint):
            best = catalog.read_manifest(storage, newest).marks.best
            break
    else:
        return None
    for each in reversed(line):
        with contextlib.suppress(DamagedCheckpoint):
            if best and each.step == best.step and catalog.read_manifest(storage, each).marks.best == best:
                return each
    return None
