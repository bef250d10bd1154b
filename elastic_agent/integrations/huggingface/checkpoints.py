"""The Trainer's own checkpoint folders, which only rank 0's node has in full."""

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
    """Many scripts refuse a folder that has files and no checkpoint, which is how a restart may find it."""
    last, job = original(folder), restart_client.current()
    if last or not job or not os.listdir(folder):
        return last
    # `train()` goes by the job's own save, whichever of these it is then given.
    if save := job.newest("train-0"):
        return str(save)
    return os.path.join(folder, "checkpoint-0") if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) else None


def choose(trainer: Any, asked: str | os.PathLike[str] | bool | None) -> str | None:
    """Collective. What to resume from when the script asks for it and the job has no save."""
    output_dir = Path(trainer.args.output_dir)
    if not asked:
        return None
    if asked is not True and (job := restart_client.current()) and Path(asked) == job.newest("train-0"):
        return None  # From `get_last`, and an earlier training's.
    if asked is not True and Path(asked).resolve().parent != output_dir.resolve():
        return os.fspath(asked)  # The script's own starting point, and the Trainer's to judge.
    names = [path.name for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    if asked is not True and _complete(Path(asked)):
        names = [Path(asked).name]
    found = [{name for name in names if _complete(output_dir / name)}] * trainer.args.world_size
    if len(found) > 1:
        dist.all_gather_object(found, found[0])
    best = max(set.intersection(*found), key=lambda name: (len(name), name), default=None)
    if (
        (names or asked is not True)
        and not best
        and trainer.is_world_process_zero()
        and (job := restart_client.current())
    ):
        job.remark(f"No checkpoint in {output_dir} is complete on every node, so training starts from the beginning.")
    return str(output_dir / best) if best else None


def _complete(folder: Path) -> bool:
    """The Trainer writes its state last."""
    try:
        json.loads((folder / STATE).read_text())
    except (OSError, ValueError):
        return False
    return True


def portable(folder: str, here: Path) -> str:
    """The job's own folder has another path on each node."""
    path = Path(os.path.abspath(folder))
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def find_best(trainer: Any) -> None:
    """The saved path may be another node's."""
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
