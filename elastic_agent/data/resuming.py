"""Puts a feed at the place that a checkpoint has saved, and says in sentences what has changed since."""

from __future__ import annotations

import contextlib
from typing import Any

from elastic_agent.data.feed import Feed
from elastic_agent.protocol.batches import BatchPlan
from elastic_agent.protocol.errors import ElasticError

OTHER_DATA = "Undo the change, or start over under another --name. With --from JOB, that keeps what has been learned."
# With these alike, and the samples themselves, a saved place in the data means the same.
_ORDER = {"samples", "shuffle", "seed", "stream", "sampler"}


def misfit(plan: BatchPlan, saved: BatchPlan) -> str | None:
    """Says what keeps a job from resuming. The micro-batch may change, since each step keeps its samples."""
    return plan.difference(saved.model_copy(update={"micro_batch": plan.micro_batch}))


def go_on(feed: Feed, saved: BatchPlan, state: dict[str, Any], step: int) -> list[str]:
    feed.load(state, step)
    if feed.plan.micro_batch == saved.micro_batch:
        return []
    return [
        f"micro_batch is {feed.plan.micro_batch}, not {saved.micro_batch}. Each step keeps its samples, but dropout "
        "and augmentation draw other random numbers, and BatchNorm and losses within a micro-batch see other groups. "
        f"The largest useful world size is now {feed.plan.most_micro_batches}."
    ]


def inherit(feed: Feed, saved: BatchPlan, state: dict[str, Any], step: int) -> list[str]:
    """For --from. The same data goes on from its saved place, whatever the batch sizes now are."""
    difference = misfit(feed.plan, saved)
    if feed.plan.model_dump(include=_ORDER) == saved.model_dump(include=_ORDER):
        with contextlib.suppress(ElasticError):
            notes = go_on(feed, saved, state | {"survey": [], "mark": None}, step)
            return [f"The data goes on where it was, and {difference}."] * bool(difference) + notes
        difference = "the samples have other values or another order"
    feed.begin_at(step)
    if feed.ends_before(step):
        raise ElasticError(
            f"--from begins at step {step}, and with its new data the script has no step left by then. "
            "Give it more steps or epochs, counted from step 0."
        )
    return [f"The job goes on with other data: {difference}."]
