"""Turns the state that a framework's adapter saves into a checkpoint's tensors and tree, and back.

A state is a dictionary whose "models" holds a list of state dicts. The checkpoint has those under the names by which
`export` finds them. Loading never runs code: a value that the tree cannot hold is stored as the bytes of `torch.save`,
which are read with `weights_only`.
"""

from __future__ import annotations

import copy
import io
import os
import pickle
import tempfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from elastic_agent.checkpoint import roles, shards, tree
from elastic_agent.checkpoint.fingerprint import checksum, fingerprint, is_plain
from elastic_agent.checkpoint.tree import FlatState
from elastic_agent.protocol.errors import UsageError
from elastic_agent.protocol.manifest import Layout

_REST, _PICKLED = "elastic_agent.adapter", "elastic_agent.pickled"
# A longer sequence of small values, such as a random generator's state, is pickled to keep it out of the manifest.
_LONGEST = 500


def _allowing_numpy() -> torch.serialization.safe_globals:
    """Lets `weights_only` load NumPy's numbers, which learning rates and best scores often are."""
    import numpy  # Every worker imports this module, but only the frameworks require NumPy.

    builders: list[Any] = [numpy.float64(0).__reduce__()[0], numpy.empty(0).__reduce__()[0]]
    dtypes = [type(numpy.dtype(code)) for code in "?bhilBHILefd"]
    return torch.serialization.safe_globals([*builders, numpy.ndarray, numpy.dtype, *dtypes])


def _sparse_file() -> BinaryIO:
    """Gives a file whose holes take no room. On Linux it is in memory, so that a full disk cannot end the script."""
    return open(os.memfd_create("state"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def unloadable(value: object) -> str:
    """Names the parts of the value that `load` would refuse, or returns "". No tensor's data is written."""
    with _sparse_file() as file, _allowing_numpy():
        try:
            with torch.serialization.skip_data():
                torch.save(value, file)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            return f"something that cannot be pickled ({error})"
        file.seek(0)
        return ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)))


def refuse_unloadable(value: object, what: str) -> None:
    if cause := unloadable(value):
        raise UsageError(
            f"{what} cannot be loaded without running code ({cause}). "
            "Keep only tensors, numbers, strings, lists and dictionaries in it."
        )


def dump(value: object) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def load(source: Path | bytes) -> Any:
    """Loads to the CPU. A file is mapped into memory, so the ranks of a node share its pages."""
    file = source if isinstance(source, Path) else io.BytesIO(source)
    with _allowing_numpy():
        return torch.load(file, map_location="cpu", weights_only=True, mmap=isinstance(source, Path))


def split(
    state: Mapping[str, Any] | None,
    replicas: list[torch.Tensor],
    gather: Callable[[Any], list[Any]],
    objects: Mapping[str, object] | None = None,
) -> tuple[FlatState, set[int]]:
    """Collective. Returns rank 0's state as this rank has it, and the indices of the tensors that only rank 0 has.

    `state` is None on the other ranks. They can upload only what is among the `replicas`, which all ranks have alike,
    and the frozen parameters if those prove equal. Anything else, such as a buffer or a callback's average, may differ
    between the ranks. `objects` has the modules and optimizers, which tell what is frozen.
    Each rank uploads its own rows of a sharded tensor, which must be among the `replicas` too.
    """
    flat, places = FlatState(Layout(tree="", tensors=()), []), []
    replicas = [*replicas, *_equal_base(objects, replicas, gather)] if objects else replicas
    if state is not None:
        refuse_unloadable(state, "The training state")
        rest = {key: state[key] for key in state if key != "models"}
        flat = roles.split(_encode(named_models(state["models"]) | {_REST: rest}), objects or {}, named_alike=False)
        known = {_place(each): at for at, each in enumerate(replicas)}
        places = [known.get(_place(each)) for each in flat.tensors]
    shapes = zlib.crc32(repr([(each.shape, each.dtype) for each in replicas]).encode())
    answers = gather((shapes, flat.layout.tensors, places))
    _, entries, places = answers[0]
    if any(answer[0] != shapes for answer in answers):
        places = [None] * len(places)
    if whole := [entry.name for entry, at in zip(entries, places, strict=True) if entry.sharded and at is None]:
        raise UsageError(f"{whole[0]} is sharded, and belongs to no model or optimizer, so it cannot be saved.")
    if state is None:
        tensors = [torch.empty(0) if at is None else replicas[at] for at in places]
        flat = FlatState(Layout(tree="", tensors=entries), tensors)
    return flat, {index for index, at in enumerate(places) if at is None}


def _equal_base(
    objects: Mapping[str, object], replicas: list[torch.Tensor], gather: Callable[[Any], list[Any]]
) -> list[torch.Tensor]:
    """Collective. Returns the parameters that are not among the `replicas`, if all ranks have them alike.

    Comparing them is several times quicker than their digests, which the ranks can then divide among themselves.
    """
    modules, trained = [each for each in objects.values() if isinstance(each, torch.nn.Module)], set(replicas)
    base = [each for module in modules for each in module.parameters() if each not in trained and is_plain(each)]
    shapes = zlib.crc32(repr([(each.shape, each.dtype) for each in base]).encode())
    kinds = gather((shapes, sum(each.nbytes for each in base) >= shards.LEAST_SHARED))
    if len(kinds) == 1 or set(kinds) != {(shapes, True)}:
        return []
    return [*base] if len(set(gather(fingerprint(base, (), reduce=checksum)))) == 1 else []


def join(flat: FlatState) -> dict[str, Any]:
    models = _decode(tree.join(*flat))
    return dict(models.pop(_REST)) | {"models": list(models.values())}


def named_models(models: list[Any]) -> dict[str, Any]:
    return {f"model {at + 1}" if at else "model": each for at, each in enumerate(models)}


def models_in(states: Mapping[str, Any]) -> list[Any]:
    return [state for name, state in states.items() if name != _REST]


def _place(tensor: torch.Tensor) -> object:
    """Is equal for a parameter and its entry in a state dict."""
    own = tree.local_part(tensor)
    return own.data_ptr(), own.shape, own.stride(), own.dtype


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str) or (kind is torch.Tensor and is_plain(value)):
        return value
    if tree.is_sharded(value):
        return value
    if kind in (list, tuple) and (len(value) <= _LONGEST or any(map(_is_large, value))):
        return kind(map(_encode, value))
    if kind in (dict, OrderedDict) and all(type(key) in (int, str) for key in value):
        return _with_values(value, _encode)
    return {_PICKLED: torch.frombuffer(bytearray(dump(value)), dtype=torch.uint8)}


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > _LONGEST


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        return load(value[_PICKLED].numpy().tobytes()) if _PICKLED in value else _with_values(value, _decode)
    return type(value)(map(_decode, value)) if isinstance(value, list | tuple) else value


def _with_values(mapping: dict[Any, Any], change: Callable[[Any], Any]) -> dict[Any, Any]:
    changed = copy.copy(mapping)  # The copy keeps a state dict's `_metadata`.
    changed.update({key: change(value) for key, value in mapping.items()})
    return changed
