"""Training that survives losing nodes. Start with `init()`; see docs/reference/api.md."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, SupportsFloat

from elastic_agent.protocol.errors import ElasticError, whole_number

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence

    from elastic_agent.client.handle import Handle
    from elastic_agent.client.submitting import Target
    from elastic_agent.data.streams.source import Stream
    from elastic_agent.training.job import Job
    from elastic_agent.training.step import Step

__all__ = ["ElasticError", "Handle", "Job", "Step", "epochs", "exact", "init", "log", "state", "stream", "submit"]
_TYPES = {"Handle": "client.handle", "Job": "training.job", "Step": "training.step"}


def __getattr__(name: str) -> Any:
    """The types are for annotations, and come with torch or Ray, so they are imported on first use."""
    if name not in _TYPES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_TYPES[name]}"), name)


def init(seed: int = 0, *, bitwise: bool = False) -> Job:
    """Join the job and seed Python, NumPy and torch alike on every worker.

    With `bitwise`, not one bit of the result depends on the workers. See docs/reference/bitwise.md.
    """
    # Imported here so that the command line and the driver start without torch.
    from elastic_agent.training.job import start

    return start(seed, bitwise)


def stream(
    source: Any,
    sample: Callable[[Any], Any] | None = None,
    *,
    substitute: Any = None,
    columns: Sequence[str] | None = None,
    buffer_bytes: int | None = None,
    buffer_rows: int | None = None,
) -> Stream:
    """Data for `job.steps()`: JSON Lines or Parquet shards, or an IterableDataset. See docs/reference/data.md.

    `sample` turns a row into a sample, on the one worker that trains on it.
    """
    from elastic_agent.data.streams.source import Stream

    buffer_bytes = None if buffer_bytes is None else whole_number("buffer_bytes", buffer_bytes)
    buffer_rows = None if buffer_rows is None else whole_number("buffer_rows", buffer_rows)
    return Stream(source, sample, substitute, columns, buffer_bytes, buffer_rows)


def exact(global_batch: int, seed: int = 0) -> None:
    """Have Lightning, Trainer or Accelerate take the same samples in each step at any world size."""
    from elastic_agent.data import seeds
    from elastic_agent.integrations import batches, import_hook

    batches.wanted = batches.Exact(whole_number("global_batch", global_batch), whole_number("seed", seed, least=0))
    import_hook.install()
    seeds.seed_unless_seeded(seeds.derive(seed, "set-up"))


def epochs(n: int) -> Iterator[int]:
    """`range(n)` for an Accelerate loop. After a restart it restores the training and begins at the saved epoch."""
    from elastic_agent.integrations.accelerate import script

    return script.run_epochs(whole_number("n", n, least=0))


def state(**initial: Any) -> Any:
    """Plain values, as attributes, that are saved and restored with an Accelerate loop or a Trainer."""
    from elastic_agent.integrations.accelerate import epochs, values

    return values.declare(initial, epochs.next_save())


def log(step: int, **values: SupportsFloat) -> None:
    """`job.log` for a script with no `job`. `step` counts from the job's start, through restarts."""
    from elastic_agent.recovery import metrics

    metrics.add(whole_number("step", step, least=0), metrics.as_numbers(values, "elastic_agent.log()"))


def submit(target: Target, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, **options: Any) -> Handle:
    """Start a script or a function as a job. The options are the command line's; see docs/reference/python.md."""
    from elastic_agent.aws import submitting

    return submitting.submit(target, args, kwargs, **options)
