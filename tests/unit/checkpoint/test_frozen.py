"""Frozen weights are stored once, and stay for as long as a checkpoint needs them."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

from elastic_agent.checkpoint import catalog, frozen, keeping, restore, shards, tree
from elastic_agent.checkpoint.dcp_index import write_index
from elastic_agent.checkpoint.shards import RowRange
from elastic_agent.checkpoint.staging import Staging
from elastic_agent.cli.commands.export import export
from elastic_agent.filesync.catalog import Catalog
from elastic_agent.jobstore import deletion, download, runs
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError
from elastic_agent.protocol.manifest import CheckpointId, Manifest
from elastic_agent.protocol.spec import JobSpec, Start
from elastic_agent.protocol.versions import Tree
from elastic_agent.recovery.state import Tracked
from elastic_agent.storage import job_storage
from elastic_agent.storage.folder import FolderStorage

BASE = 4 * 256 * 256  # The bytes of each of the two frozen layers.


class Job:
    """A model with an adapter, and the ranks that save it."""

    def __init__(self, location):
        self.location, self.storage, self.step = str(location), job_storage(str(location), "job"), 0
        layers = {name: nn.Linear(256, 256, bias=False).requires_grad_(False) for name in ("one", "two")}
        self.model = nn.ModuleDict(layers | {"adapter": nn.Linear(256, 2)})
        self.objects = {"model": self.model, "optimizer": torch.optim.SGD(self.model.parameters(), 0.1)}
        self.start(2)

    def start(self, world_size):
        self.ranks = [frozen.FrozenStore(self.storage) for _ in range(world_size)]

    def state(self):
        return Tracked(self.objects, None, torch.device("cpu")).capture()

    def snapshots(self):
        self.model.adapter.weight.data += 1
        state, size = self.state(), len(self.ranks)
        return [shards.take_snapshot(state, at, size, None, (), rank.leave_out) for at, rank in enumerate(self.ranks)]

    def upload(self, snapshots=None):
        snapshots, before, self.step = snapshots or self.snapshots(), self.shared(), self.step + 1
        checkpoint = CheckpointId(run=1, generation=1, step=self.step)
        written = tuple(rank.write(checkpoint, each) for rank, each in zip(self.ranks, snapshots, strict=False))
        self.staged = sum(copy.values.nbytes for each in snapshots for _, copy in each.copies) / BASE
        self.written = sum(len(self.storage.get(key)) for key in self.shared() - before) / BASE
        return Manifest(checkpoint=checkpoint, layout=snapshots[0].layout, shards=written)

    def save(self, snapshots=None, keep=1):
        """Returns about how many frozen layers were copied to host memory, and how many were written."""
        catalog.commit(self.storage, manifest := self.upload(snapshots))
        keeping.prune(self.storage, keep)
        self.assert_stored(manifest.checkpoint)
        return round(self.staged, 1), round(self.written, 1)

    def assert_stored(self, checkpoint, storage=None):
        stored = restore.read_state(storage or self.storage, checkpoint).tensors
        torch.testing.assert_close(stored, self.state().tensors, rtol=0, atol=0)

    def shared(self):
        return set(filter(catalog.is_shared, self.storage.keys("checkpoints")))

    def newest(self):
        return catalog.read_manifest(self.storage, catalog.committed(self.storage)[0])


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "PIECE_BYTES", BASE // 2)
    monkeypatch.setattr(shards, "LEAST_SHARED", BASE // 4)
    return Job(tmp_path / "storage")


def test_only_rows_whose_bytes_have_changed_are_copied_and_written(job):
    job.objects["average"] = average = copy.deepcopy(job.model.one)
    assert job.save() == (3, 3)
    assert job.save() == (0, 0)
    job.start(3)
    assert job.save() == (0, 0)
    job.model.two.weight.data[-1, -1] += 1e-6
    assert job.save() == (0.5, 0.5)
    assert job.save() == (0.5, 0)
    for _ in range(2):
        average.weight.data.mul_(0.9)
        assert job.save() == (1, 1)
    del job.objects["average"]
    job.model.one.requires_grad_(True)
    assert job.save()[1] == 0
    job.model.one.requires_grad_(False)
    assert job.save() == (1, 1)
    job.model.requires_grad_(True)
    job.save()
    assert list(catalog.attempts(job.storage)) == [job.newest().checkpoint] and not job.shared()


def test_a_file_that_is_mostly_unused_is_given_up(job):
    job.start(1)
    job.save()
    [first] = job.shared()
    job.model.one.requires_grad_(True)
    job.model.two.weight.data[0, 0] += 1
    for _ in range(3):
        job.save()
    assert first not in job.shared()
    assert job.save()[1] == 0


def test_an_attempt_keeps_its_rows_until_it_is_committed_or_given_up(job):
    job.upload(job.snapshots()[:1])  # The other rank dies.
    job.save()
    assert {key.split("/")[1] for key in job.shared()} == {job.newest().checkpoint.folder}
    job.model.requires_grad_(True)
    thawed = job.upload()
    job.model.one.requires_grad_(False)
    job.start(3)
    waiting = job.upload()
    assert job.written == 0
    catalog.commit(job.storage, thawed)
    keeping.prune(job.storage, 1)
    catalog.commit(job.storage, waiting)
    job.assert_stored(waiting.checkpoint)


def test_rows_that_are_pruned_before_the_pin_are_written_again(job, monkeypatch):
    job.save()
    job.model.requires_grad_(True)
    thawed, pin = job.upload(), catalog.pin
    job.model.one.requires_grad_(False)

    def pin_too_late(*args):
        catalog.commit(job.storage, thawed)
        keeping.prune(job.storage, 1)
        pin(*args)

    monkeypatch.setattr(catalog, "pin", pin_too_late)
    assert job.save() == (1, 1)


@pytest.mark.parametrize(
    "harm", [lambda storage, key: storage.delete([key]), lambda storage, key: storage.put(key, b"")]
)
def test_lost_or_damaged_rows_are_written_again(job, harm):
    job.save()
    job.save()
    harm(job.storage, min(job.shared()))
    with pytest.raises(DamagedCheckpoint, match="frozen-"):
        restore.read_state(job.storage, job.newest().checkpoint, lambda _: [each * 0 for each in job.state().tensors])
    assert job.save()[1] == 2


def test_a_base_that_memory_has_no_room_for_is_written_from_where_it_is(job, monkeypatch):
    monkeypatch.setattr(frozen, "room", lambda: 0)
    job.start(1)
    snapshots = job.snapshots()
    job.model.one.weight.data[0, 0] += 1
    with pytest.raises(frozen.Changed, match=r"model\.one\.weight changed"):
        job.upload(snapshots)
    assert job.save() == (0.5, 2)
    job.model.two.weight.data += 1
    job.start(1)
    assert job.save() == (0, 1)


def test_a_sharded_base_is_shared_across_world_sizes_and_stock_dcp_reads_it(job, tmp_path):
    def cut_by_rank():
        layout, tensors = job.state()
        for at, rank in enumerate(job.ranks):
            own = [RowRange.of_rank(index, each.shape, at, len(job.ranks)) for index, each in enumerate(tensors)]
            pieces = [(rows, rows.of(tensors)) for rows in own if rows.count]
            left_out = rank.leave_out(layout, pieces)
            rest = [piece for place, piece in enumerate(pieces) if place not in left_out]
            copies, overwritten = Staging().fill([values for _, values in rest])
            placed = [(rows, each) for (rows, _), each in zip(rest, copies, strict=True)]
            snapshot = shards.Snapshot(at, len(job.ranks), layout, placed, overwritten, 0)
            yield dataclasses.replace(snapshot, unstaged=left_out.values())

    job.save([*cut_by_rank()])
    job.start(3)
    assert job.save([*cut_by_rank()]) == (2, 0)
    job.model.one.weight.data[100, 0] += 1
    assert job.save([*cut_by_rank()]) == (0.3, 0.3)
    job.save([*cut_by_rank()])
    job.start(5)
    assert job.save([*cut_by_rank()]) == (2, 0)
    (folder := tmp_path / "download").mkdir()
    download.fetch(job.storage, folder, True, pytest.fail)
    write_index(job.newest(), folder)
    dcp.load(loaded := {"model": Job(tmp_path).model.state_dict()}, checkpoint_id=folder, no_dist=True)
    torch.testing.assert_close(loaded["model"], job.model.state_dict(), rtol=0, atol=0)


def test_a_reader_fetches_only_the_frozen_rows_that_it_lacks(job, monkeypatch):
    job.save()
    own, read, get_range = [each.clone() for each in job.state().tensors], [], FolderStorage.get_range
    own[1][0, 0] += 1
    assert restore.equal_to_stored(job.newest(), dict(enumerate(own))) == {0}
    monkeypatch.setattr(FolderStorage, "get_range", lambda *args: read.append(args[-1]) or get_range(*args))
    restore.read_state(job.storage, job.newest().checkpoint, lambda layout: own)
    assert round(sum(read) / BASE, 1) == 0.5
    torch.testing.assert_close(own, job.state().tensors, rtol=0, atol=0)


def test_a_job_from_another_has_its_own_base(job):
    job.save()
    job.save()
    Catalog(job.storage, 1).commit_with(job.newest().checkpoint, Tree())
    new = job_storage(job.location, "new")
    runs.claim_run(new, JobSpec(name="new", script="", start_from=Start(job="job")), job.location)
    deletion.delete_job(job.storage, "job")
    assert not job.storage.keys("")
    job.assert_stored(catalog.committed(new)[0], new)
    job.storage = new
    job.start(1)
    assert job.save() == (0, 0)


def test_the_adapter_is_all_but_the_parameters_that_have_stayed_frozen(job, tmp_path):
    def exported(adapter):
        export("job", job.location, tmp_path / "out.safetensors", None, [], True, adapter)
        return load_file(tmp_path / "out.safetensors")

    job.save()
    assert set(exported(adapter=True)) == {"adapter.weight", "adapter.bias"}
    torch.testing.assert_close(exported(adapter=False), job.model.state_dict(), rtol=0, atol=0)
    job.model.two.weight.data[0, 0] += 1
    job.save()
    job.save()
    assert set(exported(adapter=True)) == {"adapter.weight", "adapter.bias", "two.weight"}
    with pytest.raises(ElasticError, match=r"takes the name of a \.safetensors or \.pt file"):
        export("job", job.location, tmp_path / "folder", None, [], False, adapter=True)
    job.model.requires_grad_(True)
    job.save()
    with pytest.raises(ElasticError, match="marks no parameter of model as frozen"):
        exported(adapter=True)
    assert tree.join(*job.state())["model"].keys() == exported(adapter=False).keys()


@pytest.mark.parametrize("reader", ["export", "download"])
def test_damage_that_is_found_during_an_upload_is_repaired(job, tmp_path, reader):
    job.save()
    job.model.two.weight.data += 1
    job.save()
    uploaded = job.upload()
    job.storage.put(min(job.shared()), b"")
    with pytest.raises(ElasticError, match="damaged"):
        if reader == "export":
            export("job", job.location, tmp_path / "out.pt", 2, [], False)
        else:
            (tmp_path / "out").mkdir()
            download.fetch(job.storage, tmp_path / "out", True, print)
    catalog.commit(job.storage, uploaded)
    assert job.save()[1] == 2
    assert job.save()[1] == 0
    assert not [key for key in job.storage.keys("checkpoints") if "damaged" in key]
    export("job", job.location, tmp_path / "out.pt", None, [], False, adapter=True)
    assert set(torch.load(tmp_path / "out.pt")) == {"adapter.weight", "adapter.bias", "two.weight"}


def test_a_large_average_with_no_room_costs_only_one_checkpoint(job, monkeypatch):
    monkeypatch.setattr(frozen, "room", lambda: 0)
    monkeypatch.setattr(frozen, "_FILE_BYTES", BASE // 2)
    job.start(1)
    job.model["average"], dropped = copy.deepcopy(job.model.one), 0
    for _ in range(4):
        snapshots = job.snapshots()
        job.model.average.weight.data += 1
        try:
            catalog.commit(job.storage, job.upload(snapshots))
        except frozen.Changed:
            dropped += 1
    assert (dropped, job.staged) == (1, pytest.approx(1, abs=0.1))
