"""What earlier releases stored must resume, and nothing that is stored may run code or reach outside its job."""

import hashlib
import io
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from elastic_agent.checkpoint import catalog, keeping, restore
from elastic_agent.filesync import catalog as versions
from elastic_agent.jobstore import runs
from elastic_agent.protocol.errors import DamagedCheckpoint, ElasticError
from elastic_agent.protocol.spec import JobSpec, Run
from elastic_agent.storage import job_storage, output_index
from tests.jobs import torchrun
from tests.rig.story import JOBS

FIXTURES = Path(__file__).parents[2] / "fixtures"
MANIFEST = "checkpoints/step-000000005-run1-gen1/manifest.json"


def stored(stage, name, folder="format1"):
    shutil.copytree(FIXTURES / folder / name, Path(stage.location, "job"))
    return stage.storage


def rewrite(storage, key, **changes):
    """With a checksum that holds, computed as docs/reference/formats.md says."""
    fields = json.loads(storage.get(key)) | changes | {"sha256": ""}
    checksum = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
    storage.put(key, json.dumps(fields | {"sha256": checksum}).encode())


def assert_matches_plain_pytorch(stage, output, first_step):
    assert stage.result.state == "succeeded"
    assert [row["step"] for row in stage.trace.rows()] == list(range(first_step, torchrun.STEPS))
    torch.testing.assert_close(stage.output(output)["model"], torchrun.plain_pytorch(), rtol=0, atol=1e-9)


def test_a_checkpoint_of_format_1_resumes_after_its_drivers_death(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.2)
    storage = stored(stage, "elastic")
    assert Run.from_json(storage.get("runs/000001/run.json")).spec.checkpoint_every == 0.01
    assert (runs.read_status(storage).state, runs.read_status(storage).checkpoint_step) == ("running", 5)
    stage.run(FIXTURES / "regression.py", nodes="a")
    assert_matches_plain_pytorch(stage, "result.pt", first_step=5)
    assert (stage.download(tmp_path / "download") / "first.txt").read_text() == "from the first run"
    assert "World size 2 at step 0." in [entry.text for entry in runs.read_log(storage)]


@pytest.mark.parametrize("number", [2, 3])
def test_a_checkpoint_of_a_later_format_resumes(stage, tmp_path, monkeypatch, number):
    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.2)
    assert json.loads(stored(stage, "elastic", f"format{number}").get(MANIFEST))["format"] == number
    assert (stage.download(tmp_path / "before") / "first.txt").read_text() == "from the first run"
    stage.run(FIXTURES / "regression.py", nodes="a")
    assert_matches_plain_pytorch(stage, "result.pt", first_step=5)
    assert (stage.download(tmp_path / "download") / "first.txt").read_text() == "from the first run"


def test_a_job_that_went_back_resumes_on_its_line_and_keeps_what_it_chose(stage):
    stored(stage, "kept", "format4")
    stage.run(FIXTURES / "scored_regression.py", nodes="a", keep=1)
    assert_matches_plain_pytorch(stage, "result.pt", first_step=5)
    run, held = runs.read_run(stage.storage, 3), ["run 2 went back to step 4"]
    assert (str(run.origin), run.skipped) == ("old@1", ((100, 101),))
    kept = {each.step: why for each, why in keeping.reasons(stage.storage, 1).items()}
    assert kept == {2: ["--keep-every"], 3: ["best"], 4: ["--keep-every"], 6: held, 7: held, 12: ["newest"]}


def test_frozen_rows_resume_from_the_folder_of_a_checkpoint_that_is_gone(stage):
    shared = {key for key in stored(stage, "frozen", "format5").keys("checkpoints") if catalog.is_shared(key)}
    stage.run(FIXTURES / "frozen_regression.py", nodes="a", args=("7",), keep=1)
    assert [row["step"] for row in stage.trace.rows()] == list(range(5, torchrun.STEPS))
    expected = torchrun.plain_pytorch() | {"table": torch.full((256, 256), 3.0), "scale": torch.tensor([1.0, 2.0])}
    torch.testing.assert_close(stage.output()["model"], expected, rtol=0, atol=1e-9)
    assert set(filter(catalog.is_shared, stage.storage.keys("checkpoints"))) <= shared


@pytest.mark.parametrize("folder", ["format1", "format3"])
def test_a_scripts_own_save_resumes(stage, folder):
    stored(stage, "synced", folder)
    assert stage.output("ckpt/model.pt")["step"] == 2
    stage.run(JOBS / "torchrun.py", nodes="a")
    assert_matches_plain_pytorch(stage, "ckpt/model.pt", first_step=2)


@pytest.mark.parametrize(
    ("name", "key", "use"),
    [
        ("synced", "runs/000001/status.json", lambda job: runs.claim_run(job, JobSpec(name="job", script=""), "")),
        ("synced", "synced/versions/000001-000000002.json", versions.read),
        ("elastic", "runs/000001/outputs.json", output_index.read),
        ("elastic", MANIFEST, lambda job: catalog.read_newest(job, restore.read_state, pytest.fail)),
        ("elastic", MANIFEST, keeping.prune),
    ],
)
def test_a_newer_format_is_refused_and_left_alone(stage, name, key, use):
    rewrite(storage := stored(stage, name), key, format=9)
    before = [storage.keys(folder) for folder in ("runs", "checkpoints", "synced")]
    with pytest.raises(ElasticError, match=r"stored in format 9, and this release reads up to format [1-5]\. Upgrade"):
        use(storage)
    assert [storage.keys(folder) for folder in ("runs", "checkpoints", "synced")] == before


def test_a_shard_with_a_payload_is_skipped_and_not_run(stage, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    storage, warnings = stored(stage, "elastic"), []
    torch.save(Payload(), file := io.BytesIO())
    piece = {"tensor": 0, "first_row": 0, "rows": 1, "offset": 0, "length": len(data := file.getvalue())}
    shard = {"file": "__0_0.distcp", "size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pieces": [piece]}
    storage.put(MANIFEST.replace("manifest.json", shard["file"]), data)
    rewrite(storage, MANIFEST, shards=[shard])
    assert catalog.read_newest(storage, restore.read_state, warnings.append)
    assert warnings == ["Skipped the checkpoint at step 5: shard __0_0.distcp holds something other than tensors."]
    assert not (tmp_path / "ran").exists()
    torch.load(io.BytesIO(data), weights_only=False)
    assert (tmp_path / "ran").exists(), "The payload is a dud."


@pytest.mark.parametrize("file", ["../step-000000001-run1-gen1/__0_0.distcp", "/__0_0.distcp", ".metadata"])
def test_a_shards_name_stays_in_its_checkpoint(stage, tmp_path, file):
    storage = stored(stage, "elastic")
    shard = json.loads(storage.get(MANIFEST.replace("5-run", "1-run")))["shards"][0]
    rewrite(storage, MANIFEST, shards=[shard | {"file": file}])
    with pytest.raises(DamagedCheckpoint, match="which is not a shard"):
        restore.read_state(storage, catalog.committed(storage)[0])
    folder = stage.download(tmp_path / "download", checkpoint=True)
    assert json.loads((folder / "manifest.json").read_text())["checkpoint"]["step"] == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["download", "storage"]


def test_an_outputs_key_stays_in_its_job(stage, tmp_path):
    job_storage(stage.location, "other").put("outputs/private", b"")
    rewrite(stored(stage, "elastic"), "runs/000001/outputs.json", keys={"a": "../other/outputs/private"})
    with pytest.raises(ElasticError, match="outside the job's storage"):
        stage.download(tmp_path / "download")


@pytest.mark.parametrize("name", ["..", "../other", "a/b", "/root", "", ".", "a\n"])
def test_a_jobs_name_stays_in_its_prefix(tmp_path, name):
    for location in (str(tmp_path), "s3://bucket/prefix"):
        with pytest.raises(ElasticError, match="is not a job name"):
            job_storage(location, name)
