"""Reads and sets the counters of Lightning's loops.

Lightning's own restart logic repeats or drops work, depending on the hook that saved. So the job's checkpoints are made
only after all of a step's or an epoch's work, and the loops are started afresh from that place.
"""

from __future__ import annotations

from typing import Any

from elastic_agent.integrations import batches


def steps_of_the_epoch(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.current


def is_over(trainer: Any) -> bool:
    """Does what the fit loop's `done` does, without printing."""
    stopped = trainer.should_stop and trainer.fit_loop._can_stop_early
    return bool(
        stopped or 0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= trainer.current_epoch
    )


def start_afresh(trainer: Any) -> None:
    loop = trainer.fit_loop
    for progress in (loop.epoch_progress.current, loop.epoch_progress.total):
        progress.reset_on_restart()
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()
    if batches.wanted:  # Validation that spans epochs goes by this count.
        loop.epoch_loop.batch_progress.total.reset()
        loop.epoch_loop.batch_progress.total.increment_by(trainer.global_step)


def resume_the_scripts_checkpoint(trainer: Any) -> dict[str, Any] | None:
    """Returns the place inside the epoch, if any. It counts steps, since batch numbers may be another world size's."""
    loop, position = trainer.fit_loop, None
    epochs = loop.epoch_progress
    if epochs.current.started > epochs.current.processed and not loop.epoch_loop.batch_progress.is_last_batch:
        position = {"steps": steps_of_the_epoch(trainer).completed}
    else:
        for progress in (epochs.current, epochs.total):
            progress.completed = progress.started
    loop.epoch_loop._batches_that_stepped = trainer.global_step
    start_afresh(trainer)
    return position
