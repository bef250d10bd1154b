"""Samplers that follow the world size."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DistributedSampler, Sampler

from elastic_agent.data import seeds
from elastic_agent.integrations.horovod import collectives, world


class ElasticSampler(Sampler[int]):
    """Deals the samples that this epoch has not yet used to the workers, in an order that no resize changes."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.indices: list[int] = []  # This rank's indices in the pass in progress.
        self._begin(0, torch.zeros(len(dataset), dtype=torch.bool, device="cpu"))

    def __len__(self) -> int:
        return -(-self._left // world.size())

    def __iter__(self) -> Iterator[int]:
        order = torch.arange(len(self._used), device="cpu")
        if self.shuffle:
            generator = torch.Generator().manual_seed(seeds.derive(self.seed, "epoch", self.epoch))
            order = torch.randperm(len(order), generator=generator, device="cpu")
        order = order[~self._skipped[order]]
        # Workers need equally many batches, so the last round is filled up from the first.
        places = torch.arange(len(self), device="cpu") * world.size() + world.rank()
        self.indices, self._iterated = order[places % max(1, len(order))].tolist(), True
        return iter(self.indices)

    def set_epoch(self, epoch: int) -> None:
        # A function that is entered again in mid-epoch often begins with this call, and must not repeat samples.
        if epoch != self.epoch or self._iterated:
            self._begin(epoch, torch.zeros(len(self.dataset), dtype=torch.bool, device="cpu"))

    def get_indices(self, batch_idx: int, batch_size: int) -> list[int]:
        return self.indices[batch_idx * batch_size : (batch_idx + 1) * batch_size]

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        self.record_indices(self.get_indices(batch_idx, batch_size))

    def record_indices(self, indices: Iterable[int]) -> None:
        self._unshared += map(int, indices)

    def reset(self) -> None:
        """The next pass leaves out what the workers have committed."""
        self._skipped = self._used.clone()
        self._left = int((~self._skipped).sum())

    def state_dict(self) -> dict[str, Any]:
        """The state includes what other workers had processed at the last commit."""
        return {"epoch": self.epoch, "used": self._used.index_fill(0, self._unshared_indices(), True)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(state_dict["used"]) != len(self.dataset):
            raise ValueError(f"The dataset's length is {len(self.dataset)}, not {len(state_dict['used'])}.")
        self._begin(state_dict["epoch"], state_dict["used"].to("cpu", copy=True))

    def _begin(self, epoch: int, used: torch.Tensor) -> None:
        self.epoch, self._used, self._iterated = epoch, used, False
        self._unshared: list[int] = []
        self.reset()

    def _unshared_indices(self) -> torch.Tensor:
        return torch.tensor(self._unshared, dtype=torch.int64, device="cpu")


def merge_records(sampler: ElasticSampler) -> None:
    """Collective. Each worker then knows what all have used, so losing one loses no record."""
    sampler._used[collectives.allgather_async(sampler._unshared_indices(), "state.commit()").wait()] = True
    sampler._unshared.clear()


def samplers_for_this_rank() -> list[DistributedSampler[Any]]:
    """Finds the samplers that the set-up made from `hvd.size()` and `hvd.rank()`, which scripts do not track."""
    place = world.size(), world.rank()
    return [
        each
        for each in gc.get_objects()
        if type(each) is DistributedSampler and (each.num_replicas, each.rank) == place
    ]


def aim_at_this_rank(sampler: DistributedSampler[Any]) -> None:
    """Gives the sampler the present rank and size. A worker that was set up alone would read the whole dataset."""
    dataset, epoch = sampler.dataset, sampler.epoch
    aimed = DistributedSampler[Any](
        dataset, world.size(), world.rank(), sampler.shuffle, sampler.seed, sampler.drop_last
    )
    vars(sampler).update(vars(aimed), epoch=epoch)
