"""Chooses among the Trainer's own checkpoint folders, which only rank 0's node has in full."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from elastic_agent.integrations.patching import Call
from elastic_agent.recovery import restart_client

STATE = "trainer_state.json"


def get_last(original: Call, folder: str | os.PathLike[str]) -> Any:
    """Wraps `get_last_checkpoint`, since many scripts refuse a folder that has files and no checkpoint."""
    last, job = original(folder), restart_client.current()
    if last or not job or not os.listdir(folder):
        return last
    # Whichever of these paths the script passes on, `train()` resumes from the job's own checkpoint.
    if save := job.newest("train-0"):
        return str(save)
    restarted = job.joining or int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    return os.path.join(folder, "checkpoint-0") if restarted else None


def choose(trainer: Any, asked: str | os.PathLike[str] | bool | None) -> str | None:
    """Collective. Returns the folder to resume from when the script asks for one and the job has no checkpoint."""
    output_dir, job = Path(trainer.args.output_dir), restart_client.current()
    if not asked or (job and job.joining):
        return None
    if asked is not True and job and Path(asked) == job.newest("train-0"):
        return None  # The path came from `get_last`, and belongs to an earlier training.
    if asked is not True and Path(asked).resolve().parent != output_dir.resolve():
        return os.fspath(asked)  # This is the script's own starting point, which the Trainer checks.
    names = [path.name for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    if asked is not True and _complete(Path(asked)):
        names = [Path(asked).name]
    found = [{name for name in names if _complete(output_dir / name)}] * trainer.args.world_size
    if len(found) > 1:
        dist.all_gather_object(found, found[0])
    best = max(set.intersection(*found), key=lambda name: (len(name), name), default=None)
    if job and (names or asked is not True) and not best:
        job.warn(f"No checkpoint in {output_dir} is complete on every node, so training starts from the beginning.")
    return str(output_dir / best) if best else None


def _complete(folder: Path) -> bool:
    """The Trainer writes its state last, so a folder with a readable state is complete."""
    try:
        json.loads((folder / STATE).read_text())
    except (OSError, ValueError):
        return False
    return True


def find_best(trainer: Any) -> None:
    """Points the Trainer at its best checkpoint on this node, since the saved path may be another node's."""
    folder = os.path.join(trainer.args.output_dir, f"checkpoint-{trainer.state.best_global_step}")
    trainer.state.best_model_checkpoint = folder if os.path.isdir(folder) else None


def share_weights(trainer: Any) -> None:
    """Collective. Gives every rank the weights of rank 0."""
    if trainer.args.world_size > 1:
        for value in trainer.model.state_dict().values():
            if isinstance(value, torch.Tensor):
                shared = value.to(trainer.args.device).contiguous()
                dist.broadcast(shared, 0)
                value.copy_(shared)
