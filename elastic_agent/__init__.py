"""Training that survives losing nodes. Start with `init()`; see docs/api.md."""

from __future__ import annotations

from typing import TYPE_CHECKING

from elastic_agent.protocol.errors import ElasticError

if TYPE_CHECKING:
    from elastic_agent.training.job import Job

__all__ = ["ElasticError", "init"]


def init(seed: int = 0) -> Job:
    """Join the job and seed Python, NumPy and torch alike on every worker."""
    # Imported here so that the command line and the driver start without torch.
    from elastic_agent.training.job import start

    return start(seed)
