"""Keeps the script's logs and checkpoints in one place, although each node has a working folder of its own."""

from __future__ import annotations

import contextlib
import csv
import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.integrations.patching import Call
from elastic_agent.recovery import restart_client

_LOGGERS = ("CSVLogger", "TensorBoardLogger")
# Those loggers make their folder's path from these attributes. The first two are paths themselves.
_PLACE = ("_root_dir", "_save_dir", "_name", "_version", "_sub_dir")
_ORIGIN, VERSIONS = "elastic_train_origin", "versions.json"
_CHUNK = 64 << 20

# The version numbers that this process's loggers have chosen.
versions: dict[str, int] = {}
# The folders of the logs that this process took over when it became rank 0.
continued: set[str] = set()


def same_version(choose: Call, logger: Any) -> int:
    """Gives the script's nth logger in a folder the number that it had before, although that folder is restored."""
    version = int(choose(logger))
    if job := restart_client.current():
        kind = f"{type(logger).__name__} {os.path.relpath(logger.root_dir, job.working_dir)}"
        key = next(key for n in itertools.count() if (key := f"{kind} {n}") not in versions)
        for file in filter(Path.exists, (save / VERSIONS for save in job.saves())):
            version = json.loads(file.read_text()).get(key, version)
        versions[key] = version
    return version


def spare_earlier_rows(delete: Call, writer: Any) -> None:
    """Keeps a resumed job's CSV log, which Lightning would delete when it finds the folder in use."""
    job = restart_client.current()
    if job and (job.saves() or writer.log_dir in continued) and writer._fs.isfile(writer.metrics_file_path):
        with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
    else:
        delete(writer)


def keep_logs(trainer: Any, places: list[dict[str, Any]] | None) -> None:
    """Collective. Moves the loggers to their saved `places`, since a script may name folders after the time of day."""
    if not places or len(places) != len(trainer.loggers):
        places = trainer.strategy.broadcast(log_places(trainer))
    for logger, saved in zip(trainer.loggers, places, strict=True):
        now = _place(logger)
        place = {key: saved[key] for key in now if key in saved}
        place |= {key: _moved(place[key], saved[_ORIGIN]) for key in _PLACE[:2] if key in place}
        if now | place != now:
            logger.finalize("interrupted")
            vars(logger).update(place, _experiment=None)
    _keep([logger.log_dir for logger in trainer.loggers if is_a(logger, *_LOGGERS)])
    for callback in trainer.callbacks:
        if is_a(callback, "SaveConfigCallback"):
            callback.overwrite = True  # LightningCLI stops when it finds the last generation's config.yaml.


def log_places(trainer: Any) -> list[dict[str, Any]]:
    return [_place(logger) | {_ORIGIN: _root()} for logger in trainer.loggers]


def use_this_nodes(trainer: Any) -> None:
    """Collective. Points each ModelCheckpoint at this node's folder. Lightning gives every rank rank 0's path."""
    if restart_client.current() and (callbacks := _checkpointing(trainer)):
        origin, current = trainer.strategy.broadcast((_root(), os.getcwd()))
        for callback in callbacks:
            if current != origin and is_local(callback.dirpath):  # The next generation may move elsewhere.
                callback.dirpath = os.path.join(current, callback.dirpath)
            callback.dirpath = _moved(callback.dirpath, origin)
        if trainer.state.fn == "fit":
            _keep([callback.dirpath for callback in callbacks])


def note_origin(checkpoint: dict[str, Any]) -> None:
    """Notes which working folder the paths in a checkpoint belong to."""
    job = restart_client.current()
    for state in checkpoint.get("callbacks", {}).values():
        if job and "best_k_models" in state:
            state[_ORIGIN] = (job.job_name, _root())


def follow(trainer: Any, checkpoint: dict[str, Any], reuse: bool) -> None:
    """Moves a checkpoint's paths to this node. With `reuse`, its folders replace the script's."""
    for callback in _checkpointing(trainer) if (job := restart_client.current()) else ():
        state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
        name, origin = state.get(_ORIGIN, (None, None))
        if job and name == job.job_name:
            paths = ("dirpath", "best_model_path", "kth_best_model_path", "last_model_path")
            state |= {key: _moved(state[key], origin) for key in paths if state[key]}
            state["best_k_models"] = {_moved(path, origin): score for path, score in state["best_k_models"].items()}
            if reuse and is_local(state["dirpath"]) == is_local(callback.dirpath):
                callback.dirpath = state["dirpath"]


def rank_0s_name(choose: Call, callback: Any, candidates: Any, trainer: Any, *args: Any, **options: Any) -> str:
    """Collective. A file's name may hold a metric that each rank has its own value of, and any may become rank 0."""
    origin, path = trainer.strategy.broadcast((_root(), choose(callback, candidates, trainer, *args, **options)))
    return _moved(path, origin)


def describe_saves(trainer: Any) -> list[tuple[str, dict[str, Any]]]:
    """Returns what decides whether a ModelCheckpoint saves next, and is missing from its state."""
    names = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")
    return [
        (_root(), {name: vars(each)[name] for name in names if name in vars(each)}) for each in _checkpointing(trainer)
    ]


def resume_saves(trainer: Any, described: list[tuple[str, dict[str, Any]]]) -> None:
    for callback, (origin, values) in zip(_checkpointing(trainer), described, strict=True):
        vars(callback).update({name: _moved(at, origin) if isinstance(at, str) else at for name, at in values.items()})


def share_checkpoints(trainer: Any) -> None:
    """Collective. Puts rank 0's best and last checkpoints on every node, since every rank may go on to load them."""
    fetched = dist.get_backend() == "elastic"  # A training that ends in place leaves all files on all nodes.
    if trainer.num_nodes == 1 and not fetched:
        return
    group = None if fetched else dist.new_group(backend="gloo")
    for callback in trainer.checkpoint_callbacks:
        for attribute in ("best_model_path", "last_model_path"):
            # A file's name may hold a metric, which each rank has its own value of.
            origin, path = trainer.strategy.broadcast((_root(), getattr(callback, attribute, "")))
            if path and is_local(path):
                setattr(callback, attribute, path := _moved(path, origin))
                if group:
                    _copy_from_rank_0(Path(path), trainer, group)
    if group:
        dist.barrier(group)
        dist.destroy_process_group(group)


def _copy_from_rank_0(path: Path, trainer: Any, group: Any) -> None:
    size = trainer.strategy.broadcast(path.stat().st_size if path.is_file() else 0)
    receives = size and trainer.local_rank == 0 and not trainer.is_global_zero
    with contextlib.ExitStack() as stack:
        if receives:
            path.parent.mkdir(parents=True, exist_ok=True)
            # The copy gets another name at first, in case the nodes share the folder after all.
            copy = stack.enter_context(tempfile.NamedTemporaryFile(dir=path.parent, delete=False))
        elif size and trainer.is_global_zero:
            source = stack.enter_context(path.open("rb"))
        for start in range(0, size, _CHUNK):
            chunk = bytearray(min(_CHUNK, size - start))
            if trainer.is_global_zero:
                source.readinto(chunk)
            dist.broadcast(torch.frombuffer(chunk, dtype=torch.uint8), 0, group)
            if receives:
                copy.write(chunk)
    if receives:
        os.replace(copy.name, path)


def is_local(path: object) -> bool:
    return "://" not in str(path)


def _keep(folders: list[str]) -> None:
    """Has the job store those of the folders that are outside the working folder, which is stored anyway."""
    job, paths = restart_client.current(), {Path(os.path.abspath(folder)) for folder in folders if is_local(folder)}
    if job and (outside := sorted(path for path in paths if not path.is_relative_to(_root()))):
        job.keep(*outside)


def _checkpointing(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.checkpoint_callbacks if is_a(callback, "ModelCheckpoint")]


def _place(logger: Any) -> dict[str, Any]:
    """Returns a logger's folder with absolute paths, since the script may change directory in each generation."""
    if not is_a(logger, *_LOGGERS):
        return {}
    place = {key: getattr(logger, key) for key in _PLACE if hasattr(logger, key)} | {"_version": logger.version}
    paths = {key: os.path.expandvars(os.path.expanduser(place[key])) for key in _PLACE[:2] if key in place}
    return place | {key: os.path.abspath(path) for key, path in paths.items() if is_local(path)}


def _root() -> str:
    job = restart_client.current()
    assert job
    return os.path.realpath(job.working_dir)


def _moved(path: str, origin: str) -> str:
    """Translates a path in another node's working folder to this node's."""
    return str(_root() / Path(path).relative_to(origin)) if Path(path).is_relative_to(origin) else path


def is_a(value: object, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(value).__mro__)
