"""Says in sentences how one run's submission differs from the last."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence

from elastic_agent.filesync.inventory import Inventory
from elastic_agent.filesync.selection import abridged
from elastic_agent.protocol.spec import JobSpec, Run, worker_range

# The fields of a spec that are options of the same name, and the word for each when it has no value.
_OPTIONS = {
    **dict.fromkeys(("gpus_per_worker", "cpus_per_worker", "checkpoint_every", "step_timeout"), "auto"),
    **dict.fromkeys(("idle_timeout", "on_demand_after"), "never"),
    **dict.fromkeys(("heartbeat_timeout", "storage_timeout", "max_failures", "budget"), "none"),
    **dict.fromkeys(("keep", "keep_every", "drop"), "none"),
    **dict.fromkeys(("resume_args", "sync_paths", "exclude", "ignore", "data"), "none"),
    "gpu_types": "any",
}


def of_spec(old: JobSpec, new: JobSpec) -> Iterator[str]:
    yield from _changed("The script", old.script, new.script)
    yield from of_words("The arguments", old.args, new.args)
    yield from _changed("--workers", _workers(old), _workers(new))
    for field in _OPTIONS:
        option = "--" + field.removesuffix("_paths").removesuffix("_types").replace("_", "-")
        yield from _changed(option, _as_typed(old, field), _as_typed(new, field))


def of_start(run: Run) -> Iterator[str]:
    if run.origin:
        yield f"The job began from step {run.origin.step} of job {run.origin.job}, and has its own copy of that."
    if (step := run.spec.go_back_to) is not None:
        yield f"Going back to {'the best step' if step == 'best' else f'step {step}'}. Every checkpoint so far stays."


def of_words(what: str, old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    return _changed(what, *(f"`{shlex.join(words)}`" if words else "none" for words in (old, new)))


def of_inventory(old: Inventory, new: Inventory) -> Iterator[str]:
    if old.key_id != new.key_id:
        shared = {*old.private.keys() & new.private.keys(), *old.env.keys() & new.env.keys()}
        if shared:
            yield f"The last run came from another machine or release, so these cannot be compared: {abridged(shared)}."
        old = with_fingerprints_of(new, old)
    yield from _differences("Files", old.public | old.private, new.public | new.private)
    yield from _differences("--env values", old.env, new.env)


def with_fingerprints_of(source: Inventory, inventory: Inventory) -> Inventory:
    """Fingerprints under different keys cannot be compared, so what both have is taken to be the same."""
    private = {name: source.private.get(name, mark) for name, mark in inventory.private.items()}
    env = {name: source.env.get(name, mark) for name, mark in inventory.env.items()}
    return inventory.model_copy(update={"private": private, "env": env})


def _differences(what: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    changed = {name for name in old.keys() & new.keys() if old[name] != new[name]}
    for verb, names in (("changed", changed), ("added", new.keys() - old.keys()), ("removed", old.keys() - new.keys())):
        if names:
            yield f"{what} {verb} since the last run: {abridged(names)}."


def _changed(what: str, old: str, new: str) -> Iterator[str]:
    if old != new:
        yield f"{what} changed from {old} to {new}."


def _workers(spec: JobSpec) -> str:
    if spec.max_workers is None:
        return f"{spec.min_workers} or more workers"
    return worker_range(spec.min_workers, spec.max_workers, spec.world_sizes)


def _as_typed(spec: JobSpec, field: str) -> str:
    value = getattr(spec, field)
    if value in (None, ()):
        return _OPTIONS[field]
    if isinstance(value, tuple):
        return f"`{shlex.join(map(str, value))}`"
    if field.startswith("keep"):
        return str(value)
    return f"{value:g}{'s' * field.endswith(('_timeout', '_every', '_after'))}"
