"""Extracts chosen tracked objects from a checkpoint for `export`, with wrappers' prefixes removed from the keys."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from elastic_agent.checkpoint import restore, tree
from elastic_agent.checkpoint.shards import RowRange
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.manifest import Layout, Manifest, PeftAdapter
from elastic_agent.storage import Storage

# The attributes in which torch.compile, activation checkpointing and FSDP keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def outline(layout: Layout) -> dict[str, Any]:
    """Returns each tracked object's state with a placeholder for each tensor, so that no shard has to be read."""
    return _states(layout, {})


def is_module(state: Any) -> bool:
    return "" in getattr(state, "_metadata", ())


def select(states: dict[str, Any], path: str) -> Any:
    """Returns the state of a tracked object, or of a submodule given by a dotted path such as `ema.module`."""
    if path in states:
        return states[path]
    name, _, inner = path.partition(".")
    if is_module(state := states.get(name)) and inner and inner in states[name]._metadata:
        return _module_state(_below(states[name], inner), _below(states[name]._metadata, inner))
    problem = f"{name} has no submodule {inner!r}" if is_module(state) else f"The job tracks no {path!r}"
    raise ElasticError(f"{problem}. Give --object one of: {', '.join(states)}.")


def base_of(manifest: Manifest, paths: Sequence[str]) -> set[int]:
    """Returns the indices of the frozen parameters under the paths, except those that are known to have changed.

    A PEFT adapter's own are no part of the base even if they are frozen, as in LoRA-FA or a moving average.
    """
    entries, changed = manifest.layout.tensors, {rows.tensor for rows in manifest.frozen if rows.changed}
    frozen = {index for index in _under(manifest.layout, paths) if entries[index].role == "frozen"} - changed
    return {index for index in frozen if not any(_is_of(each, entries[index].name) for each in manifest.layout.peft)}


def peft_adapter(layout: Layout, paths: Sequence[str]) -> PeftAdapter | None:
    """Returns the adapter of the one PEFT model that is at or under the paths."""
    prefixes = tuple(f"{path}." for path in paths)
    found = [each.model_copy(update={"module": _plain(each.module)}) for each in layout.peft]
    found = [each for each in found if f"{each.module}.".startswith(prefixes)]
    return found[0] if len(found) == 1 else None


def as_peft_saves(state: Mapping[str, Any], adapter: PeftAdapter) -> dict[str, Any]:
    """PEFT's files leave the adapter's name out of the keys, so that it can be loaded under any name."""
    named = _name_in_keys(adapter)
    return {named.sub("", key): value for key, value in state.items() if ".original_module." not in key}


def read(storage: Storage, manifest: Manifest, paths: Sequence[str], left_out: Collection[int] = ()) -> Any:
    """Reads the state at one path. Several modules are combined as in a `ModuleDict`, and other objects in a dict."""
    entries = manifest.layout.tensors
    wanted = [RowRange.whole(at, entries[at].shape) for at in _under(manifest.layout, paths) if at not in left_out]
    tensors = zip(wanted, restore.read_rows(storage, manifest, wanted), strict=True)
    states = _states(manifest.layout, {rows.tensor: tensor for rows, tensor in tensors}, left_out)
    chosen = {path: select(states, path) for path in paths}
    if len(chosen) == 1:
        return chosen[paths[0]]
    if not all(map(is_module, chosen.values())):
        return chosen
    return _module_state(
        {f"{path}.{key}": value for path, state in chosen.items() for key, value in state.items()},
        {f"{path}.{key}".rstrip("."): each for path, state in chosen.items() for key, each in state._metadata.items()},
    )


def _name_in_keys(adapter: PeftAdapter) -> re.Pattern[str]:
    name = re.escape(adapter.name)
    return re.compile(rf"\.modules_to_save\.{name}(?=\.)|\.{name}(?=(\.\w+)?$)")


def _is_of(adapter: PeftAdapter, name: str) -> bool:
    return name.startswith(f"{adapter.module}.") and bool(_name_in_keys(adapter).search(name, len(adapter.module)))


def _under(layout: Layout, paths: Sequence[str]) -> list[int]:
    prefixes = tuple(f"{path}." for path in paths)
    return [
        index
        for index, entry in enumerate(layout.tensors)
        if f"{entry.name}.".startswith(prefixes) or f"{_plain(entry.name)}.".startswith(prefixes)
    ]


def _states(layout: Layout, tensors: dict[int, torch.Tensor], left_out: Collection[int] = ()) -> dict[str, Any]:
    unread, unwanted = torch.zeros((), device="cpu"), torch.zeros((), device="cpu")
    tensors = tensors | dict.fromkeys(left_out, unwanted)
    states = tree.join(layout, [tensors.get(index, unread) for index in range(len(layout.tensors))])
    # Leave out the library's own entries: the job's position, and the return value of a Horovod script's function.
    theirs = {name: state for name, state in states.items() if name.partition(".")[0] != "elastic_agent"}
    return {name: _unwrapped(state, unwanted) if is_module(state) else state for name, state in theirs.items()}


def _unwrapped(state: Any, unwanted: torch.Tensor) -> Any:
    # A wrapper and the module in it end up with the same key. The module's version comes later, so it wins.
    versions = {_plain(key): value for key, value in state._metadata.items()}
    return _module_state({_plain(key): value for key, value in state.items() if value is not unwanted}, versions)


def _module_state(values: Mapping[str, Any], versions: Mapping[str, Any]) -> Any:
    state: Any = OrderedDict(values)
    state._metadata = OrderedDict(versions)
    return state


def _below(items: Mapping[str, Any], path: str) -> dict[str, Any]:
    return {key[len(path) + 1 :]: value for key, value in items.items() if f"{key}.".startswith(f"{path}.")}


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)
