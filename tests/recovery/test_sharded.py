"""job.shard(): FSDP2 under the driver, under torchrun's environment and alone."""

import socket
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from elastic_agent.checkpoint.dcp_index import write_index
from elastic_agent.cli.commands.export import export
from elastic_agent.protocol.manifest import Manifest
from tests.jobs.recipe import Recipe, plain_pytorch
from tests.rig.processes import ForkedScript
from tests.rig.story import JOBS, Cue, answer, arguments, assert_same_model, kill, replace_all, wait_for

# Five micro-batches, and one in an epoch's last step.
RECIPE = Recipe(samples=92, global_batch=15, micro_batch=3, epochs=2, evaluate_every=4)


def halting_after(step, action):
    waiting = answer("await an order to save", at="after", step=step, times=float("inf"))
    return Cue(lambda stage, visit: action(stage), at="before", step=step, rank=0), waiting


def cancel_once_training(stage):
    """Before the driver has heard of that, it would see nothing to save."""
    wait_for(lambda: stage.status().world_size, "the job to train")
    stage.cancel()


def story():
    return (
        *halting_after(6, lambda stage: stage.warn("b", seconds=30)),
        *halting_after(8, lambda stage: stage.add("d")),
        kill(at="before optimizer", step=10, node="a"),
        replace_all("e", step=11),
    )


def run_ranks(folder, world_size, *command):
    """With the environment that torchrun gives, or with none if `world_size` is 0. Gives the outputs folder."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"TORCHELASTIC_RUN_ID": "job", "WORLD_SIZE": str(world_size)}
    scripts = []
    for rank in range(world_size or 1):
        (own := folder / f"{rank}-of-{world_size}").mkdir()
        scripts.append(ForkedScript([*map(str, command)], shared | {"RANK": str(rank)} if world_size else {}, own))
    for code, output in [script.wait() for script in scripts]:
        assert code == 0, output
    return folder / f"0-of-{world_size}" / "outputs"


def test_a_warning_a_join_a_loss_and_a_total_loss(s3_stage):
    stage = s3_stage
    stage.recipe = RECIPE
    result = stage.run(JOBS / "sharded.py", *story(), args=arguments(RECIPE), checkpoint_every=1000)
    stage.assert_matches_plain_pytorch()
    taken = [(row["step"], row["world_size"]) for row in stage.trace.rows() if row["rank"] == 0]
    sizes = {3: range(7), 2: (7, 8)}, {3: [9], 2: (9, 10), 1: range(9, 14)}
    assert taken == [(step, size) for part in sizes for size, steps in part.items() for step in steps]
    assert {row["rows"] for row in stage.trace.rows() if row["step"] == 0} == {6, 4}  # Of 16.
    assert len({round(row["norm"], 9) for row in stage.trace.rows() if row["step"] == 9}) == 1
    assert (result.failures, result.generation) == (0, 5)
    assert "Traceback" not in stage.said()


def test_checkpoints_pass_between_replicas_shards_and_stock_pytorch(stage, tmp_path):
    pair = {"nodes": "ab", "min_workers": 2}
    cancel = halting_after(2, cancel_once_training)
    assert stage.train(RECIPE, *cancel, nodes="a").state == "cancelled"
    cancel = halting_after(4, cancel_once_training)
    assert stage.run(JOBS / "sharded.py", *cancel, args=[*arguments(RECIPE), "meta"], **pair).state == "cancelled"
    expected = plain_pytorch(RECIPE, 5)["model"]
    loaded = {"model": {name: torch.empty_like(value) for name, value in expected.items()}}
    folder = stage.download(tmp_path / "download", checkpoint=True)
    write_index(Manifest.from_json((folder / "manifest.json").read_bytes()), folder)
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(loaded, checkpoint_id=folder)
    torch.testing.assert_close(loaded["model"], expected, rtol=0, atol=1e-9)
    export("job", stage.location, tmp_path / "model.pt", step=None, objects=[], force=False)
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), expected, rtol=0, atol=1e-9)

    # Only rank 1 reads the damaged piece, and both must go back.
    shard = next(Path(stage.location).rglob("step-000000005*/__1_0.distcp"))
    sound, manifest = shard.read_bytes(), Manifest.from_json(shard.with_name("manifest.json").read_bytes())
    at = next(piece.offset for piece in manifest.shards[1].pieces if manifest.layout.tensors[piece.tensor].sharded)
    shard.write_bytes(sound[:at] + b"?" + sound[at + 1 :])
    cancel = halting_after(3, cancel_once_training)
    assert stage.run(JOBS / "sharded.py", *cancel, args=arguments(RECIPE), **pair).state == "cancelled"
    assert "Skipped the checkpoint at step 5: shard __1_0.distcp fails its checksum" in stage.said()
    assert [row["step"] for row in stage.trace.rows()] == [3, 3]

    stage.train(RECIPE, nodes="a")
    stage.assert_matches_plain_pytorch()
    assert stage.trace.rows()[0]["step"] == 4


def test_plain_python_and_torchrun(tmp_path):
    recipe = replace(RECIPE, samples=32, epochs=1, evaluate_every=2)
    for world_size in (0, 2):
        outputs = run_ranks(tmp_path, world_size, JOBS / "sharded.py", *arguments(recipe))
        assert_same_model(torch.load(outputs / "result.pt"), plain_pytorch(recipe))


def test_meta_device_mixed_precision_token_weights_and_refusals(tmp_path):
    alone, together = (torch.load(run_ranks(tmp_path, n, JOBS / "sharded_features.py") / "start.pt") for n in (0, 3))
    torch.testing.assert_close(alone, together, rtol=0, atol=0)
    assert not alone["blocks.0.linear1.weight"].equal(alone["blocks.1.linear1.weight"])
