"""Finds what would make a framework's script wrong if its workers kept their processes through a change of ranks."""

from __future__ import annotations

from elastic_agent import torch_private
from elastic_agent.integrations.in_place.kept_ranks import Script
from elastic_agent.recovery.agent_requests import STAYS_IN_RESTART_MODE
from elastic_agent.recovery.restart_client import RestartClient


def obstacle(job: RestartClient) -> str | None:
    """Collective. Returns why the training must recover by restart, or "" if the driver says that at the restart."""
    if job.spec.max_workers == 1 or job.noted(STAYS_IN_RESTART_MODE):
        return ""
    own_groups = job.has_other_groups(torch_private.process_groups())
    found = "the script has made a process group of its own" if own_groups else _kept_rank(Script.running())
    return next(filter(None, job.gather(found)), None)


def decline(job: RestartClient, reason: str) -> None:
    if reason:
        job.warn(f"This training recovers by restarting every worker, and not in place, because {reason}.")


def rank_read_later() -> str | None:
    """Describes a variable that holds the rank of the set-up, and that the code after the training reads."""
    name = Script.running().read_later()
    return name and f"`{name}`, which depends on an earlier rank or world size"


def _kept_rank(script: Script) -> str | None:
    if found := script.read_in_training():
        return (
            f"{found[0]} reads `{found[1]}`, which depends on the rank or the world size of the set-up. "
            "Ask the trainer for it each time, to recover in place"
        )
    if script.chooses_callbacks_by_rank():
        return "the script adds a callback on some ranks only. Add it on all, and ask for the rank inside it"
    return None
