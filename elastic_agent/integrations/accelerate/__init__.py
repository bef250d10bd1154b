"""The adapter for Hugging Face Accelerate, with the list of what it patches. The Trainer's adapter builds on it."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from elastic_agent.integrations.accelerate import script, topology
from elastic_agent.integrations.accelerate.topology import ACCELERATE
from elastic_agent.integrations.patching import Call, Patches

_kept = contextlib.ExitStack()


def _create(original: Call, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    if topology.active():
        _patch()
        topology.check_arguments(original, accelerator, *args, **kwargs)
    original(accelerator, *args, **kwargs)
    if topology.active():
        script.adopt(accelerator)


# A script may make a PartialState or a scheduler before its Accelerator.
_AT_IMPORT: Patches = {
    ":Accelerator.__init__": _create,
    ":PartialState.__init__": topology.start_process_group,
    "torch.optim.lr_scheduler:LRScheduler.__new__": script.note_scheduler,
}
_AT_FIRST_ACCELERATOR: Patches = {
    ":Accelerator.prepare_data_loader": script.prepare_loader,
    ":Accelerator.prepare_model": script.prepare_model,
    ":Accelerator.backward": script.backward,
    ":Accelerator._do_sync": script.accumulate,
    ":Accelerator.unscale_gradients": script.unscale,
    ":Accelerator.log": script.log,
    ":Accelerator.register_save_state_pre_hook": None,
    ":Accelerator.register_load_state_pre_hook": None,
    ".data_loader:DataLoaderShard.__iter__": script.iterate,
    ".data_loader:DataLoaderShard.__len__": script.length,
    ".data_loader:DataLoaderDispatcher.__iter__": script.iterate,
    ".data_loader:DataLoaderDispatcher.__len__": script.length,
    ".data_loader:DataLoaderStateMixin.begin": None,
    ".data_loader:DataLoaderStateMixin.end": None,
    ".optimizer:AcceleratedOptimizer.step": script.step_optimizer,
    ".scheduler:AcceleratedScheduler.step": script.step_scheduler,
}


def adapt(module: Any) -> None:
    ACCELERATE.install(_AT_IMPORT)


@functools.cache
def _patch() -> None:
    """Applies the patches for good, since nothing tells us when a script's own loop has ended."""
    _kept.enter_context(ACCELERATE.patched(_AT_FIRST_ACCELERATOR))
