"""Keeps the script's logs and checkpoints in one place, although each node has folders of its own."""

from __future__ import annotations

import contextlib
import csv
import os
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.integrations.lightning.patching import Call, Package, submitted
from elastic_agent.training import resumable

_LOGGERS = ("CSVLogger", "TensorBoardLogger")
# What those loggers make their folder's path from.
_PLACE = ("_root_dir", "_save_dir", "_name", "_version", "_sub_dir")
_ORIGIN = "elastic_train_origin"
_CHUNK = 64 << 20

_kept: list[Path] = []
_loggers_made: Counter[tuple[str, str]] = Counter()


def adapt(package: Package, fabric: Package) -> None:
    for logger in _LOGGERS:
        package.around(f"loggers:{logger}.__init__", submitted)(_number_the_logger)

    @fabric.around("loggers.csv_logs:_ExperimentWriter._check_log_dir_exists", submitted)
    def spare_earlier_rows(check: Call, writer: Any) -> None:
        pass

    @fabric.around("loggers.csv_logs:_ExperimentWriter.save", submitted)
    def keep_earlier_columns(save: Call, writer: Any) -> None:
        if not writer.metrics_keys and writer._fs.isfile(writer.metrics_file_path):
            with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])
        save()

    @package.around("callbacks:ModelCheckpoint.setup", submitted)
    def use_this_nodes_folder(setup: Call, callback: Any, trainer: Any, pl_module: Any, stage: str) -> None:
        setup(trainer, pl_module, stage)
        callback.dirpath = _moved(callback.dirpath, trainer.strategy.broadcast(os.getcwd()))
        if stage == "fit":
            keep([callback.dirpath])

    @package.around("callbacks:ModelCheckpoint.state_dict", submitted)
    def note_the_folder(state_dict: Call, callback: Any) -> Any:
        return state_dict() | {_ORIGIN: (_job().job_name, os.getcwd())}

    @package.around("callbacks:ModelCheckpoint.load_state_dict", submitted)
    def follow_the_folder(load: Call, callback: Any, state_dict: dict[str, Any]) -> None:
        state = state_dict
        name, origin = state.get(_ORIGIN, (None, None))
        if name == _job().job_name:
            paths = ("dirpath", "best_model_path", "kth_best_model_path", "last_model_path")
            state = state | {key: _moved(state[key], origin) for key in paths if state[key]}
            state["best_k_models"] = {_moved(path, origin): score for path, score in state["best_k_models"].items()}
        load(state)

    @package.around("strategies:Strategy.save_checkpoint", submitted)
    def save_on_every_node(save: Call, strategy: Any, checkpoint: Any, filepath: Any, **options: Any) -> None:
        """What the script saves after training, it may go on to load on every rank."""
        save(checkpoint, filepath, **options)
        finished = strategy.lightning_module.trainer.state.finished
        if finished and _is_local(filepath) and strategy.local_rank == 0 and not strategy.is_global_zero:
            strategy.checkpoint_io.save_checkpoint(checkpoint, filepath, **options)


def keep_logs(trainer: Any, places: list[dict[str, Any]] | None) -> None:
    """Collective. `places` are those of the last save: a script may name its folders after the time of day."""
    if places and len(places) == len(trainer.loggers):
        for logger, saved in zip(trainer.loggers, places, strict=True):
            now = _place(logger)
            place = {key: saved[key] for key in now if key in saved}
            place |= {key: _moved(place[key], saved[_ORIGIN]) for key in ("_root_dir", "_save_dir") if key in place}
            if now | place != now:
                logger.finalize("interrupted")
                vars(logger).update(place, _experiment=None)
    keep([logger.log_dir for logger in trainer.loggers if _is_a(logger, *_LOGGERS)])
    for callback in trainer.callbacks:
        if _is_a(callback, "SaveConfigCallback"):
            callback.overwrite = True  # LightningCLI stops when it finds the last generation's config.yaml.


def log_places(trainer: Any) -> list[dict[str, Any]]:
    return [_place(logger) | {_ORIGIN: os.getcwd()} for logger in trainer.loggers]


def reuse_checkpoint_folders(trainer: Any, states: dict[str, Any]) -> None:
    """Collective. `states` are the callbacks' in the last save, whose best checkpoints are in the folders of then."""
    for callback in trainer.checkpoint_callbacks:
        state = states.get(callback.state_key, {})
        if _ORIGIN in state and _is_local(state["dirpath"]) == _is_local(callback.dirpath):
            callback.dirpath = _moved(state["dirpath"], state[_ORIGIN][1])
            keep([callback.dirpath])


def keep(folders: list[str]) -> None:
    """Collective."""
    paths = {Path(os.path.abspath(folder)) for folder in folders if _is_local(folder)}
    new = sorted(path for path in paths if not any(map(path.is_relative_to, _kept)))
    _job().keep(*new)
    _kept.extend(new)


def share_checkpoints(trainer: Any) -> None:
    """Collective. Puts rank 0's best and last checkpoints on every node, since every rank may go on to load them."""
    if trainer.num_nodes == 1:
        return
    group = dist.new_group(backend="gloo")
    for callback in trainer.checkpoint_callbacks:
        for attribute in ("best_model_path", "last_model_path"):
            # A file's name may hold a metric, which each rank has its own value of.
            origin, path = trainer.strategy.broadcast((os.getcwd(), getattr(callback, attribute, "")))
            if path and _is_local(path):
                setattr(callback, attribute, path := _moved(path, origin))
                _copy_from_rank_0(Path(path), trainer, group)
    dist.barrier(group)
    dist.destroy_process_group(group)


def _copy_from_rank_0(path: Path, trainer: Any, group: Any) -> None:
    size = trainer.strategy.broadcast(path.stat().st_size if path.is_file() else 0)
    receives = size and trainer.local_rank == 0 and not trainer.is_global_zero
    with contextlib.ExitStack() as stack:
        if receives:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Under another name, in case the nodes share the folder after all.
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


def _number_the_logger(init: Call, logger: Any, *args: Any, **kwargs: Any) -> None:
    """Gives the script's nth logger in a folder the same version in every generation."""
    init(*args, **kwargs)
    if logger._version is not None or not _is_local(logger.root_dir):
        return
    root = Path(os.path.expandvars(logger.root_dir)).expanduser()
    root.mkdir(parents=True, exist_ok=True)
    # The first free version when the job came to this node. A link appears whole, and only one rank's does.
    first = root / f".first-version-of-{_job().job_name}"
    with tempfile.NamedTemporaryFile("w", dir=root) as draft, contextlib.suppress(FileExistsError):
        print(logger._get_next_version(), file=draft, flush=True)
        os.link(draft.name, first)
    kind = (str(root.resolve()), type(logger).__name__)
    logger._version = int(first.read_text()) + _loggers_made[kind]
    _loggers_made[kind] += 1


def _place(logger: Any) -> dict[str, Any]:
    if not _is_a(logger, *_LOGGERS):
        return {}
    return {key: getattr(logger, key) for key in _PLACE if hasattr(logger, key)} | {"_version": logger.version}


def _moved(path: str, origin: str) -> str:
    """A path in another node's current folder, as it is here."""
    return str(Path.cwd() / Path(path).relative_to(origin)) if Path(path).is_relative_to(origin) else path


def _is_local(path: object) -> bool:
    return "://" not in str(path)


def _is_a(value: object, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(value).__mro__)


def _job() -> resumable.Resumable:
    job = resumable.current()
    assert job
    return job
