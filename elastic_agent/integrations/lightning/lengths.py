"""At the unchanged level a resize changes the length of an epoch. Settings made for another length must not fail."""

from __future__ import annotations

import functools
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR

from elastic_agent.integrations.lightning import loops
from elastic_agent.integrations.lightning.patching import Call, Package, exact, submitted


def _resumed() -> bool:
    return loops.resumed() and not exact()


def adapt(package: Package) -> None:
    _hold_cycles_at_their_end()

    @package.around("loops:_FitLoop.setup_data", lambda: submitted() and not exact())
    def validate_within_the_epoch(setup: Call, loop: Any) -> None:
        trainer, every = loop.trainer, loop.trainer.val_check_interval
        if not isinstance(every, int) or trainer.check_val_every_n_epoch is None:
            setup()
            return
        trainer.val_check_interval = 1.0
        try:
            setup()
        finally:
            trainer.val_check_interval = every
        trainer.val_check_batch = min(every, loop.max_batches or every)

    @package.around("trainer.connectors.checkpoint_connector:_CheckpointConnector.restore_lr_schedulers", _resumed)
    def rescale_cycles(restore: Call, connector: Any) -> None:
        """The script has just sized its cycle for this world size. It goes on from the same fraction."""
        schedulers = [config.scheduler for config in connector.trainer.lr_scheduler_configs]
        cycles = [
            (each, each.total_steps, each._schedule_phases) for each in schedulers if isinstance(each, OneCycleLR)
        ]
        restore()
        for cycle, total, phases in cycles:
            cycle.last_epoch = round(cycle.last_epoch * total / cycle.total_steps)
            cycle.total_steps, cycle._schedule_phases = total, phases


@functools.cache
def _hold_cycles_at_their_end() -> None:
    """A cycle of a fixed size, or a rounded one, can still be shorter than the run."""

    @Package("torch.optim").around("lr_scheduler:OneCycleLR.get_lr", _resumed)
    def hold(get_lr: Call, cycle: Any) -> Any:
        cycle.last_epoch = min(cycle.last_epoch, cycle.total_steps - 1)
        return get_lr()
