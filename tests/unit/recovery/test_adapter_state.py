"""An adapter's state goes through a sharded checkpoint unchanged."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

from elastic_agent.checkpoint import catalog, restore, shards
from elastic_agent.protocol.manifest import CheckpointId, Manifest
from elastic_agent.recovery import adapter_state
from elastic_agent.storage import job_storage


def test_ranks_share_the_replicas_and_everything_else_is_rank_0s(tmp_path):
    storage, checkpoint = job_storage(str(tmp_path), "job"), CheckpointId(run=1, generation=1, step=1, serial=1)
    others = {
        "device": torch.device("cpu"),
        "keys": {(0, "done"): 3},
        "long": tuple(range(999)),
        "lr": numpy.float64(2),
    }
    answers, parts = [], []
    for rank in range(3):
        model = torch.nn.BatchNorm1d(6)
        model.running_mean += 1 + rank
        state = None if rank else {"models": [model.state_dict()], "sparse": torch.eye(2).to_sparse(), **others}
        flat, rank_0_only = adapter_state.split(
            state, [*model.parameters()], lambda own: answers.append(own) or answers
        )
        parts.append(shards.take_snapshot(flat, rank, 3, rank_0_only=rank_0_only))
    assert len({part.layout.digest for part in parts}) == 1
    assert all(part.copies for part in parts)
    written = tuple(shards.write_shard(storage, checkpoint, part) for part in parts)
    catalog.commit(storage, Manifest(checkpoint=checkpoint, layout=parts[0].layout, shards=written))

    state = adapter_state.join(restore.read_state(storage, checkpoint))
    model.load_state_dict(state.pop("models")[0])
    assert (model.running_mean.tolist(), model.weight.tolist()) == ([1] * 6, [1] * 6)
    assert torch.equal(state.pop("sparse").to_dense(), torch.eye(2))
    assert state == others


def test_a_long_list_of_large_tensors_is_not_copied():
    average = [torch.zeros(1000) for _ in range(600)]
    flat, _ = adapter_state.split({"models": [], "average": average}, [], lambda own: [own])
    assert [each.data_ptr() for each in flat.tensors] == [each.data_ptr() for each in average]


@pytest.mark.parametrize("difference, rows", [(0, [512, 512]), (1e-3, [1024, 0])])
def test_ranks_share_a_base_only_if_they_have_it_alike(monkeypatch, difference, rows):
    monkeypatch.setattr(shards, "PIECE_BYTES", 2**16)
    answers, barrier = [None, None], threading.Barrier(2, timeout=60)

    def share(rank):
        def gather(own):
            barrier.wait()
            answers[rank] = own
            barrier.wait()
            return answers.copy()

        model = torch.nn.Embedding.from_pretrained(torch.zeros(1024, 128))
        model.weight[-1, -1] += rank * difference
        state = None if rank else {"models": [model.state_dict()]}
        flat, rank_0_only = adapter_state.split(state, [], gather, {"model": model})
        return sum(each.count for each, _ in shards.share_of(flat, rank, 2, rank_0_only))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(share, range(2))) == rows


def test_checking_a_state_needs_no_disk_and_no_copy_of_its_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "unusable"))
    assert adapter_state.unloadable({"weights": torch.empty(2**28), "path": tmp_path}) == "pathlib.PosixPath"
