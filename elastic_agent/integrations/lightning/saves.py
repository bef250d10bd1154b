"""The job's own saves: Lightning's checkpoint as plain data."""

from __future__ import annotations

import pickle
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from elastic_agent.protocol.errors import UsageError

FILE = "trainer.ckpt"
OURS = "elastic_train"

_NUMPY: list[Any] = [np.empty(0).__reduce__()[0], np.ndarray, np.dtype, *{type(np.dtype(c)) for c in "?bhilBHILefd"}]
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


def collect(trainer: Any, ours: dict[str, Any]) -> dict[str, Any]:
    """Collective."""
    state: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    # The script gives its hyperparameters anew in each generation, so those that are code are not missed.
    for key in _HYPERPARAMETERS:
        state.pop(key.replace("hyper_parameters", "hparams_type"), None)
        if key in state:
            state[key] = {name: value for name, value in state[key].items() if _is_plain(value)}
    state["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)
    weights = state.pop("state_dict")
    # A schedule written with NumPy leaves its scalars in the optimizer.
    plain: dict[str, Any] = apply_to_collection(state | {OURS: ours}, np.generic, lambda scalar: scalar.item())
    return plain | {"state_dict": weights}


def write(state: dict[str, Any], folder: Path) -> None:
    with (folder / FILE).open("w+b") as file:
        if _trouble(state, file):
            rehearse(state)


def read(folder: Path) -> dict[str, Any]:
    with torch.serialization.safe_globals(_NUMPY):
        state: dict[str, Any] = torch.load(folder / FILE, map_location="cpu", weights_only=True)
    return state


def rehearse(state: dict[str, Any]) -> None:
    """Refuses what `read` could not load. It writes no tensor's data."""
    parts = {f"the state of {name}": part for name, part in state["callbacks"].items()}
    for name, part in (parts | {repr(key): part for key, part in state.items()}).items():
        with tempfile.TemporaryFile() as file, torch.serialization.skip_data():
            trouble = _trouble(part, file)
        if trouble:
            raise UsageError(
                f"Lightning's checkpoint could not be resumed without running code from storage: {name} holds "
                f"{trouble}. Keep only tensors, numbers, strings, lists and dicts there, or allow the class with "
                "torch.serialization.add_safe_globals()."
            )


def _trouble(value: object, file: IO[bytes]) -> str:
    try:
        torch.save(value, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        return f"something that cannot be pickled ({error})"
    file.seek(0)
    with torch.serialization.safe_globals(_NUMPY):
        return ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    return value is None or type(value) in (bool, int, float, str, bytes)
