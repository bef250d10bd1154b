"""Turns Lightning's checkpoint into the plain state that the job saves, and back."""

from __future__ import annotations

from typing import Any

import numpy
from lightning_utilities.core.apply_func import apply_to_collection

from elastic_agent.integrations.lightning import folders
from elastic_agent.protocol.errors import UsageError
from elastic_agent.recovery import adapter_state, restart_client

OURS = "elastic_train"  # The key of the adapter's own part of a checkpoint.


def collect(trainer: Any, ours: dict[str, Any]) -> dict[str, Any]:
    """Collective. Returns the state to save, and refuses one that could not be loaded."""
    state: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False) | {OURS: ours}
    # The script gives its hyperparameters anew in each generation, so those that are code are not missed.
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        state.pop(key.replace("hyper_parameters", "hparams_type"), None)
        if key in state:
            state[key] = {name: value for name, value in state[key].items() if _is_plain(value)}
    state["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)
    folders.note_origin(state)
    weights = state.pop("state_dict")
    # A schedule written with NumPy leaves its scalars in the optimizer.
    state = apply_to_collection(state, numpy.generic, lambda scalar: scalar.item())
    parts = {f"the state of {name}": part for name, part in state["callbacks"].items()}
    for name, part in (parts | {repr(key): part for key, part in state.items()}).items():
        if trouble := adapter_state.unloadable(part):
            raise UsageError(
                f"Lightning's checkpoint could not be resumed without running code from storage: {name} holds "
                f"{trouble}. Keep only tensors, numbers, strings, lists and dicts there, or allow the class with "
                "torch.serialization.add_safe_globals()."
            )
    return {"models": [weights], "lightning": state}


def as_checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    """Turns what `collect` returned into Lightning's checkpoint. Older releases saved that checkpoint itself."""
    return saved if "state_dict" in saved or not saved else saved["lightning"] | {"state_dict": saved["models"][0]}


def completed(checkpoint: dict[str, Any], module: Any) -> dict[str, Any]:
    """Adds the frozen parameters. Call it right before the module loads, since it may refer to the module's own."""
    job = restart_client.current()
    assert job
    return checkpoint | {"state_dict": job.complete([checkpoint["state_dict"]], [module])[0]}


def from_checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    """Turns what an older release saved into what `collect` returns."""
    return {"models": [saved.pop("state_dict")], "lightning": saved} if "state_dict" in saved else saved


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    return value is None or type(value) in (bool, int, float, str, bytes)
