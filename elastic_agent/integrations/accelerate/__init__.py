"""Hugging Face Accelerate; see docs/huggingface.md. The Trainer's adapter builds on this one."""

from __future__ import annotations

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from elastic_agent.integrations.accelerate import script, topology
from elastic_agent.integrations.accelerate.wrapping import around


def adapt(module: Any) -> None:
    around(module.PartialState, "__init__", topology.start_process_group)
    around(module.Accelerator, "__init__", script.create)
    around(module.Accelerator, "prepare_data_loader", script.prepare_loader)
    around(module.Accelerator, "prepare_model", topology.wrap_after_evaluation)
    for name in ("prepare_model", "prepare_optimizer", "load_state", "save_state", "log", "end_training"):
        around(module.Accelerator, name, getattr(script, name))
    for loader in (module.data_loader.DataLoaderShard, module.data_loader.DataLoaderDispatcher):
        around(loader, "__iter__", script.iterate)
        around(loader, "__len__", script.length)
    around(module.optimizer.AcceleratedOptimizer, "step", script.step_optimizer)
    around(module.scheduler.AcceleratedScheduler, "step", script.step_scheduler)
    LRScheduler.__new__ = staticmethod(script.note_scheduler)  # type: ignore[method-assign,assignment]
