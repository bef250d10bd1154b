"""Runs `job.evaluate`: the workers share a dataset's micro-batches, and all get its metrics."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from elastic_agent import waits
from elastic_agent.comm.process_group import Group
from elastic_agent.data import generators, seeds
from elastic_agent.data.arguments import DataArguments, length_of
from elastic_agent.data.load_balance import Padded, Portion
from elastic_agent.data.loader import Loader
from elastic_agent.data.streams.source import Stream
from elastic_agent.protocol.errors import PeerLost, UsageError
from elastic_agent.recovery.session import Session
from elastic_agent.training.averages import Averages, Sum

_ALL = 2**40  # A global batch that holds any epoch.


class Evaluation:
    def __init__(
        self, data: DataArguments, function: Callable[[Any], Any], seed: int, device: torch.device, sharded: bool
    ) -> None:
        if not callable(function):
            raise UsageError("job.evaluate() takes the data, and then a function from a micro-batch to its metrics.")
        if data.micro_batch is None and not isinstance(data.dataset, DataLoader):
            raise UsageError("Give job.evaluate() micro_batch=, the samples in one forward pass.")
        if isinstance(data.dataset, DataLoader) and data.dataset.batch_size is None:
            data = dataclasses.replace(data, micro_batch=1)  # A batch sampler's batches are kept whole anyway.
        data = dataclasses.replace(data, global_batch=_ALL, shuffle=False, drop_last=False).unwrapped()
        if isinstance(data.dataset, Stream):
            raise UsageError("job.evaluate() takes a map-style dataset. Read a stream's rows into a list first.")
        length_of(data.dataset)
        self._data, self._function, self._device, self._sharded = data, function, device, sharded
        self._seed = seeds.derive(seed, "evaluation")

    @waits.declared("long work")
    def run(self, modules: Iterable[torch.nn.Module], peers: Session | Group | None) -> dict[str, float]:
        """A session makes it start over after a loss. With a group, the loss is raised. With None, it runs alone."""
        with generators.isolated(), _in_eval_mode(modules), torch.no_grad():
            feed = self._data.feed({"seed": self._seed}, total=1, epochs=None)
            with contextlib.closing(self._data.loader(feed, self._device)) as loader:
                while True:
                    group = peers.group if isinstance(peers, Session) else peers
                    summed = _summing(peers)
                    averages = self._own_share(loader, group)
                    if (lengths := summed(averages.lengths())) is None:
                        continue
                    if (means := averages.combine(lengths, summed)) is not None:
                        return means

    def _own_share(self, loader: Loader, group: Group | None) -> Averages:
        sizes = list(map(len, loader.feed.outline(0).micro_batches))
        portion = Portion.even(group.rank(), group.size()) if group else Portion.even(0, 1)
        mine, averages = portion.numbers(len(sizes)), Averages(len(sizes))
        for number, batch in loader.micro_batches(0, Padded(portion.rank, portion.costs) if self._sharded else portion):
            if group and group.aborted:
                break
            seeds.seed_all(seeds.derive(self._seed, number), self._device)
            if not isinstance(values := self._function(batch), Mapping):
                raise UsageError(
                    "The function given to job.evaluate() must return a dictionary, as in "
                    f"`{{'val_loss': loss, 'accuracy': predicted == y}}`, not a {type(values).__name__}."
                )
            if number in mine:
                averages.add(number, sizes[number], values, "job.evaluate()")
        return averages


def _summing(peers: Session | Group | None) -> Sum:
    if isinstance(peers, Session):
        return lambda values: peers.agree("call", values)

    def summed(values: torch.Tensor) -> torch.Tensor:
        try:
            return peers.sum(values) if peers else values
        except PeerLost as error:
            error.add_note("Every rank must call job.evaluate(), so it may not stand under `if job.rank == 0`.")
            raise

    return summed


@contextlib.contextmanager
def _in_eval_mode(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    roots = list(modules)
    modes = [(part, part.training) for root in roots for part in root.modules()]
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for part, training in modes:
            part.training = training
