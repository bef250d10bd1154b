"""The stored format."""

import json
import re
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_agent.checkpoint import catalog, keeping, restore, shards, tree
from elastic_agent.checkpoint.staging import Staging
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError
from elastic_agent.protocol.manifest import CheckpointId, Manifest
from elastic_agent.storage import job_storage


@pytest.fixture
def storage(tmp_path):
    return job_storage(str(tmp_path), "job")


def save(storage, state, world_size=2, commit=True, **where):
    checkpoint, flat = CheckpointId(**{"run": 1, "generation": 1, "step": 1} | where), tree.split(state)
    snapshots = [shards.take_snapshot(flat, rank, world_size) for rank in range(world_size)]
    written = tuple(shards.write_shard(storage, checkpoint, snapshot) for snapshot in snapshots)
    if commit:
        catalog.commit(storage, Manifest(checkpoint=checkpoint, layout=flat.layout, shards=written))
    return checkpoint


@pytest.mark.parametrize("world_size", [1, 3, 50])
def test_every_supported_value_comes_back_as_it_was(storage, world_size):
    state = {
        "tensors": [torch.rand(7, 3).T, torch.tensor(2), torch.zeros(0, 4), torch.ones(5).bfloat16(), torch.eye(2) > 0],
        "keys": {1: torch.tensor(1), "1": torch.tensor(2), (2, None): 3},
        "numbers": (float("inf"), 2**80, 0.1, 1j, True, None, "é\ud800", b"\0\xff"),
        "containers": [{1}, frozenset({2}), deque([3], 5), Counter("aab"), defaultdict(list, a=[1]), OrderedDict(b=2)],
        "numpy": [np.float64(0.1), np.arange(6, dtype="uint32").reshape(2, 3).T],
        "torch": [torch.float16, torch.Size([1, 2]), torch.nn.BatchNorm1d(2).state_dict()],
    }
    loaded = tree.join(*restore.read_state(storage, save(storage, state, world_size)))
    assert repr(loaded) == repr(state)
    assert loaded["torch"][2]._metadata == state["torch"][2]._metadata


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=6), st.integers(1, 9))
def test_portions_cover_each_value_once_and_are_even(shapes, parts):
    tensors = [torch.zeros(shape) for shape in shapes]
    for part in range(parts):
        mine = [rows.of(tensors).add_(1) for rows in shards.portion(tensors, part, parts)]
        widest_row = max((tensor[0].numel() if tensor.dim() else 1 for tensor in tensors if tensor.numel()), default=0)
        assert sum(map(torch.numel, mine)) <= sum(map(torch.numel, tensors)) / parts + widest_row
    assert all((tensor == 1).all() for tensor in tensors)


def test_chosen_rows_are_read_and_verified_without_the_rest(storage, monkeypatch):
    monkeypatch.setattr(shards, "PIECE_BYTES", 100)
    checkpoint = save(storage, state := [torch.rand(100, 5), torch.tensor(2), torch.rand(3, 50)], world_size=3)
    manifest = catalog.read_manifest(storage, checkpoint)
    first = storage._root / catalog.key_of(checkpoint, manifest.shards[0].file)
    first.write_bytes(b"!" + first.read_bytes()[1:])
    wanted = [shards.RowRange(0, 7, 80), shards.RowRange(0, 8, 1), shards.RowRange(0, 0, 0), shards.RowRange(1, 0, 1)]
    wanted += [shards.RowRange(2, 1, 2)]
    expected = [rows.of(state) for rows in wanted]
    torch.testing.assert_close(restore.read_rows(storage, manifest, wanted), expected, rtol=0, atol=0)
    with pytest.raises(DamagedCheckpoint, match=r"__0_0\.distcp fails its checksum"):
        restore.read_rows(storage, manifest, [shards.RowRange(0, 4, 2)])
    with pytest.raises(DamagedCheckpoint, match="no shard holds row 7 of 0"):
        restore.read_rows(storage, manifest.model_copy(update={"shards": manifest.shards[1:]}), wanted)


def test_pinned_memory_is_kept_from_forked_processes(monkeypatch):
    cudart = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cudart)
    monkeypatch.setattr(torch.cuda, "check_error", lambda _: None)
    [copy], _ = (staging := Staging()).fill([torch.ones(2)])
    staging._blocks[0].pin(-1)  # This index selects no device.
    mapping = re.search(rf"(?ms)^{copy.values.data_ptr():x}-.*?VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    assert "dc" in mapping[1].split()


def test_any_damage_to_a_manifest_is_noticed(storage):
    key = catalog.key_of(checkpoint := save(storage, {"w": torch.ones(2)}), catalog.MANIFEST)
    whole = storage.get(key)
    for at in range(0, len(whole), 3):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :]):
            (storage._root / key).write_bytes(damaged)
            with pytest.raises(DamagedCheckpoint):
                catalog.read_manifest(storage, checkpoint)


def test_a_newer_format_is_refused():
    with pytest.raises(ElasticError, match=r"format 6.*up to format 5.*Upgrade"):
        Manifest.from_json(json.dumps({"format": 6}))


def test_pruning_keeps_the_newest_three_and_attempts_that_may_still_finish(storage):
    state = {"w": torch.ones(2)}
    save(storage, state, commit=False, step=5)
    whole = [save(storage, state, step=step) for step in (10, 20, 30)]
    after_falling_back = save(storage, state, generation=2, step=15)
    unfinished = save(storage, state, commit=False, generation=2, step=16)
    keeping.prune(storage)
    assert catalog.committed(storage) == [after_falling_back, whole[2], whole[1]]
    folders = {key.split("/")[1] for key in storage.keys("checkpoints")}
    assert folders == {each.folder for each in (*whole[1:], after_falling_back, unfinished)}
