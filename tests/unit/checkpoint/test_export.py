"""Getting a model out of a checkpoint, with no cluster."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from elastic_agent.checkpoint import catalog, extract, keeping, shards
from elastic_agent.checkpoint.dcp_index import write_index
from elastic_agent.cli import main
from elastic_agent.jobstore import download
from elastic_agent.protocol.manifest import CheckpointId, Manifest
from elastic_agent.recovery.state import Tracked
from elastic_agent.storage import job_storage
from elastic_agent.storage.folder import FolderStorage
from tests.rig.disk import full_disk

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format1"


def network():
    model = nn.Sequential(nn.Embedding(30, 4), nn.BatchNorm1d(4), nn.Linear(4, 30))
    model[2].weight = model[0].weight
    return model


def save(step, **objects):
    storage, checkpoint = job_storage("storage", "job"), CheckpointId(run=1, generation=1, step=step)
    state = Tracked(objects, None, torch.device("cpu")).capture()
    written = tuple(shards.write_shard(storage, checkpoint, shards.take_snapshot(state, rank, 3)) for rank in range(3))
    catalog.commit(storage, manifest := Manifest(checkpoint=checkpoint, layout=state.layout, shards=written))
    return manifest


def assert_holds(state, original, fresh):
    fresh.load_state_dict(state)
    torch.testing.assert_close(fresh.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    def run(args, code=0):
        monkeypatch.setattr(sys, "argv", ["elastic-train", "export", "--storage", "storage", *args.split()])
        with pytest.raises(SystemExit) as ending:
            main.main()
        said = "".join(capsys.readouterr())
        assert ending.value.code == code, said
        return said

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:9")
    monkeypatch.setattr(shards, "PIECE_BYTES", 100)
    return run


def test_a_wrapped_model_with_tied_weights_loads_into_a_plain_one(export, monkeypatch):
    old, model, read, get_range = network(), network(), [], FolderStorage.get_range
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()
    wrapped = torch.compile(nn.Sequential(model[0], checkpoint_wrapper(model[1]), model[2]), backend="eager")
    save(1, net=old)
    manifest = save(2, net=wrapped, optimizer=optimizer)
    monkeypatch.setattr(FolderStorage, "get_range", lambda *args: read.append(args[-1]) or get_range(*args))
    assert export("job") == "Wrote net at step 2 to job.safetensors.\n"
    assert_holds(load_file("job.safetensors"), model, network())
    names = [entry.name for entry in manifest.layout.tensors]
    pieces = [piece for shard in manifest.shards for piece in shard.pieces if names[piece.tensor].startswith("net.")]
    assert sum(read) == sum(piece.length for piece in pieces)
    export("job -o new/Model.PT")
    assert_holds(state := torch.load("new/Model.PT"), model, network())
    assert state._metadata == model.state_dict()._metadata
    assert Path("job.safetensors").stat().st_mode == Path("new/Model.PT").stat().st_mode
    export("job -o optimizer.pt --object optimizer")
    torch.testing.assert_close(torch.load("optimizer.pt")["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
    export("job --step 1 --force")
    assert_holds(load_file("job.safetensors"), old, network())


def test_one_of_several_modules_or_all(export):
    model, ema = network(), torch.optim.swa_utils.AveragedModel(network())
    save(1, ema=ema, model=model)
    assert "also tracks ema" in export("job -o model.pt")
    assert_holds(torch.load("model.pt"), model, network())
    export("job --object ema.module")
    assert_holds(load_file("job.safetensors"), ema.module, network())
    export("job --object model --object ema --force")
    fresh = nn.ModuleDict({"model": network(), "ema": torch.optim.swa_utils.AveragedModel(network())})
    assert_holds(load_file("job.safetensors"), nn.ModuleDict({"model": model, "ema": ema}), fresh)


def test_a_refusal_says_why_and_leaves_no_file(export):
    model, odd = network(), nn.Linear(1, 1, dtype=torch.complex128)
    for step in (1, 2):
        manifest = save(step, a=model, b=odd, optimizer=torch.optim.SGD(model.parameters()))
    Path("storage/job", catalog.key_of(manifest.checkpoint, "__0_0.distcp")).write_bytes(b"")
    shutil.copytree(FORMAT_1, "storage", dirs_exist_ok=True)
    Path("mine.pt").write_text("mine")
    refusals = {
        "job": "Give --object one or more of: a, b, optimizer.",
        "job --object c": "tracks no 'c'",
        "job --object a.7": "a has no submodule '7'",
        "job --object a.": "a has no submodule ''",
        "job --object optimizer": "needs a .pt file",
        "job --object b": "or try .pt",
        "job --step 3": "Give --step one of: 1, 2.",
        "job --step 2 --object a": "step 2 is damaged",
        "job -o model.bin": "a .safetensors or .pt file",
        "job -o mine.pt --object a": "exists already",
        "job -o s3://bucket/model.pt --object a": "a file on this machine",
        "job -o mine.pt/model.pt --object a": "Check its folder",
        "synced": "elastic-train download synced --checkpoint",
        "unknown": "no job named unknown",
    }
    for args, message in refusals.items():
        assert message in export(args, code=1)
    for file in ("mine.pt", "new.safetensors"):
        with full_disk():
            assert "its disk has room" in export(f"job --object a --step 1 --force -o {file}", code=1)
    assert (sorted(map(str, Path().iterdir())), Path("mine.pt").read_text()) == (["mine.pt", "storage"], "mine")
    said = export("job --object a")
    assert "Skipped the checkpoint at step 2" in said
    assert "Wrote a at step 1" in said


def test_a_checkpoint_that_a_running_job_prunes_meanwhile_is_not_called_damaged(export, monkeypatch):
    def train_on(storage, *args):
        for step in (2, 3, 4):
            save(step, model=network())
        keeping.prune(storage)
        return read(storage, *args)

    read = extract.read
    save(1, model=network())
    monkeypatch.setattr(extract, "read", train_on)
    assert "replaced the checkpoint at step 1" in (said := export("job", code=1))
    assert "damaged" not in said


def test_a_checkpoint_with_no_checksums_of_pieces_is_exported_and_verified(export):
    shutil.copytree(FORMAT_1, "storage")
    assert "model at step 5" in export("elastic")
    assert set(load_file("elastic.safetensors")) == {"weight", "bias"}
    shard = Path("storage/elastic/checkpoints/step-000000005-run1-gen1/__0_0.distcp")
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    assert "fails its checksum" in export("elastic --step 5 --force", code=1)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_stock_dcp_reads_a_download_of_many_pieces(export):
    manifest, fresh = save(1, model=(model := network())), {"model": network().state_dict()}
    (folder := Path("download")).mkdir()
    download.fetch(job_storage("storage", "job"), folder, checkpoint=True, warn=pytest.fail)
    write_index(manifest, folder)
    dcp.load(fresh, checkpoint_id=folder, no_dist=True)
    torch.testing.assert_close(fresh["model"], model.state_dict(), rtol=0, atol=0)
