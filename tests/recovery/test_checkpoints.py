"""Total loss, and checkpoints that are torn, damaged or out of reach. The S3 server is real."""

import hashlib
import threading
import time

import pytest
import torch

from elastic_agent.checkpoint import catalog, restore, tree
from elastic_agent.protocol.errors import ElasticError
from elastic_agent.protocol.manifest import CheckpointId
from tests.jobs.recipe import Recipe, plain_pytorch
from tests.rig.scripts import write_script
from tests.rig.stage import Stage
from tests.rig.story import JOBS, Cue, answer, checkpoint, replace_all, wait_for

OFTEN = {"checkpoint_every": 0.01}


def contents(storage):
    return {
        key: storage.get(key) for folder in ("checkpoints", "runs", "synced", "logs") for key in storage.keys(folder)
    }


def flip_a_byte(storage, saved):
    key = catalog.key_of(saved, "__0_0.distcp")
    data = bytearray(storage.get(key))
    data[len(data) // 2] ^= 1
    storage.put(key, bytes(data))


def cancel_after(step):
    return Cue(
        lambda stage, visit: stage.cancel() or "await an order to save", at="after", step=step, times=float("inf")
    )


@pytest.mark.parametrize("newcomers", ["c", "cde"])
def test_a_checkpoint_at_an_epochs_end_resumes_at_any_world_size_from_one_copy(proxy, s3_stage, newcomers):
    recipe, sizes = Recipe(samples=96, width=7), []

    def measure(stage, visit):
        manifest = catalog.read_manifest(stage.storage, catalog.committed(stage.storage)[0])
        sizes.extend(shard.size for shard in manifest.shards)

    cues = *checkpoint(8), Cue(measure, step=8, rank=0), replace_all(*newcomers, step=8)
    s3_stage.train(recipe, *cues, nodes="ab", **OFTEN)
    assert proxy.shard_bytes_read == sum(sizes) > 0
    s3_stage.assert_matches_plain_pytorch()
    assert [row["step"] for row in s3_stage.trace.of("c")] == list(range(8, 24))
    assert s3_stage.trace.world_sizes() == [2, len(newcomers)]
    assert s3_stage.said("resume") == "Resumed from the checkpoint at step 8."


def test_a_resume_does_not_read_used_samples(stage):
    stage.train(Recipe(epochs=1), *checkpoint(5), replace_all("c", step=5), nodes="ab", **OFTEN)
    stage.assert_matches_plain_pytorch()
    fingerprint = {0, 48, 96}
    assert {row["read"] for row in stage.trace.rows("read") if row["node"] == "c"} == set(range(60, 97)) | fingerprint


def test_each_rank_writes_its_share_and_old_checkpoints_are_pruned(s3_stage):
    s3_stage.train(Recipe(width=200, epochs=1), *checkpoint(2), *checkpoint(4), *checkpoint(6), **OFTEN)
    kept = catalog.committed(s3_stage.storage)
    assert len(kept) == 3
    assert (kept[0].step, kept[0].final) == (9, True)
    assert len([key for key in s3_stage.storage.keys("checkpoints") if "next-step" not in key]) == 3 * 5
    sizes = [shard.size for shard in catalog.read_manifest(s3_stage.storage, kept[0]).shards]
    assert max(sizes) < 1.2 * min(sizes)


def test_a_checkpoint_with_one_of_two_shards_is_not_used(proxy, s3_stage):
    release = threading.Event()
    proxy.rule = lambda method, path: release.wait() and 503 if "step-000000006-run1-gen1/__1" in path else None

    def one_shard_is_there(stage, visit):
        torn = catalog.key_of(CheckpointId(run=1, generation=1, step=6), "__0_0.distcp")
        wait_for(lambda: torn in stage.storage.keys("checkpoints"), "rank 0's shard")

    cues = *checkpoint(5), *checkpoint(6, committed=False), Cue(one_shard_is_there, "before", step=6, rank=0)
    s3_stage.train(Recipe(), *cues, replace_all("c", step=6), nodes="ab", **OFTEN)
    release.set()
    s3_stage.assert_matches_plain_pytorch()
    assert s3_stage.said("resume") == "Resumed from the checkpoint at step 5."
    assert not any("run1-gen1" in key and "000006" in key for key in s3_stage.storage.keys("checkpoints"))


def test_a_damaged_checkpoint_is_skipped_with_the_reason(s3_stage):
    damage = Cue(lambda stage, visit: flip_a_byte(stage.storage, catalog.committed(stage.storage)[0]), step=6, rank=0)
    s3_stage.train(Recipe(), *checkpoint(5), *checkpoint(6), damage, replace_all("d", step=6), **OFTEN)
    s3_stage.assert_matches_plain_pytorch()
    assert "Skipped the checkpoint at step 6: shard __0_0.distcp fails its checksum" in s3_stage.said("warning")
    assert s3_stage.trace.of("d")[0]["step"] == 5


def test_if_every_checkpoint_is_damaged_the_job_stops(stage):
    stage.train(Recipe(), cancel_after(3))
    flip_a_byte(stage.storage, *catalog.committed(stage.storage))
    result = stage.train(Recipe())
    assert (result.state, stage.trace.rows()) == ("failed", [])
    assert "Every checkpoint" in result.reason


def test_a_slow_upload_holds_the_state_of_its_own_step(proxy, s3_stage):
    release, saved = threading.Event(), {}
    proxy.rule = lambda method, path: release.wait() and None if "step-000000004" in path else None

    def let_it_finish(stage, visit):
        release.set()
        wait_for(lambda: stage.status().checkpoint_step == 4, "the held checkpoint")
        saved.update(tree.join(*restore.read_state(stage.storage, catalog.committed(stage.storage)[0])))

    s3_stage.train(Recipe(), *checkpoint(4, committed=False), Cue(let_it_finish, step=7, rank=0), **OFTEN)
    bits = hashlib.sha256(b"".join(value.numpy().tobytes() for value in saved["model"].values())).hexdigest()
    assert bits == s3_stage.trace.of("a")[3]["weights"]
    torch.testing.assert_close(saved["model"], plain_pytorch(Recipe(), 4)["model"], rtol=0, atol=1e-9)


def test_storage_errors_are_retried_while_training_goes_on_until_they_last(proxy, s3_stage):
    faults, never = [], threading.Event()

    def rule(method, path):
        if ".distcp" in path and faults:
            return never.wait() if (fault := faults.pop(0)) == "hang" else fault
        return None

    def recovered(stage, visit):
        wait_for(lambda: stage.status().checkpoint_step == 3, "the retried checkpoint")
        assert not faults
        assert stage.status().checkpoint_age is not None
        proxy.rule = lambda method, path: 403 if ".distcp" in path else None
        return "await an order to save"

    def until_it_stops(stage, visit):
        wait_for(lambda: "Storage is failing" in (stage.status().reason or ""), "the reason to be shown")
        never.wait()

    proxy.rule = rule
    arm = Cue(lambda *_: faults.extend([503, 503, 503, "hang"]), at="voting", step=2)
    cues = *checkpoint(3, committed=False), arm, Cue(recovered, "after", step=6), Cue(until_it_stops, step=12)
    result = s3_stage.train(Recipe(), *cues, nodes="a", storage_timeout=6, **OFTEN)
    never.set()
    assert result.state == "failed"
    assert "Storage has been failing for 6 s" in result.reason
    assert "AccessDenied" in result.reason
    assert len(s3_stage.trace.rows()) == 12


def test_cancel_loses_no_step_and_the_same_name_resumes(s3_stage):
    result = s3_stage.train(Recipe(), cancel_after(10))
    assert (result.state, result.step, result.checkpoint_step, result.workers) == ("cancelled", 11, 11, ())
    s3_stage.train(Recipe(), nodes="ab")
    s3_stage.assert_matches_plain_pytorch()
    assert s3_stage.trace.rows()[0]["step"] == 11


def test_cancel_below_the_minimum_saves_the_survivors_state(stage):
    def lose_then_cancel(stage, visit):
        stage.kill("b")
        wait_for(lambda: stage.status().state == "waiting", "the wait")
        stage.cancel()

    result = stage.train(Recipe(), Cue(lose_then_cancel, step=5, node="b"), nodes="ab", min_workers=2)
    assert (result.state, result.checkpoint_step) == ("cancelled", 6)


def test_a_finished_job_can_be_run_again_and_extended(stage):
    stage.train(Recipe(epochs=1))
    before = stage.storage.keys("checkpoints")
    stage.train(Recipe(epochs=1), nodes="a")
    assert (stage.result.state, stage.trace.rows(), stage.storage.keys("checkpoints")) == ("succeeded", [], before)
    stage.train(Recipe(epochs=2), nodes="ab")
    stage.assert_matches_plain_pytorch()


def test_a_stop_on_one_rank_is_agreed_and_outlasts_a_resume(stage):
    stage.train(Recipe(), answer("stop", at="after", step=4, rank=1))
    stage.assert_matches_plain_pytorch(steps=5)
    stage.train(Recipe())
    stage.assert_matches_plain_pytorch(steps=5)
    assert stage.trace.rows() == []


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (Recipe(epochs=2, width=17), "size mismatch for first.weight"),
        (Recipe(epochs=2, samples=98), "the dataset's length is 98, not 97"),
        (Recipe(epochs=2, global_batch=10), "global_batch is 10, not 12"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_left_alone(stage, changed, cause):
    stage.train(Recipe(epochs=1))
    before = contents(stage.storage)
    result = stage.train(changed)
    assert (result.state, result.failures) == ("failed", 0)
    assert cause in result.reason
    assert "Traceback" not in result.reason + stage.said()
    assert before.items() <= contents(stage.storage).items()


def test_a_worker_that_cannot_write_fails_the_job_before_step_0(proxy, s3_stage):
    proxy.rule = lambda method, path: 403 if "probe" in path else None
    result = s3_stage.train(Recipe())
    assert (result.state, s3_stage.trace.rows()) == ("failed", [])
    assert f"(node 127.0.0.1) cannot write to {s3_stage.location}/job (AccessDenied)" in result.reason


def test_a_second_driver_for_a_running_job_is_refused(stage, tmp_path):
    def submit_again(stage, visit):
        with pytest.raises(ElasticError, match="already running"):
            Stage(tmp_path).train(Recipe())

    stage.train(Recipe(epochs=1), Cue(submit_again, step=1, rank=0))
    stage.assert_matches_plain_pytorch()


def test_a_loss_in_the_vote_that_halts_a_cancelled_job(stage):
    lose_c = Cue(lambda stage, visit: (time.sleep(0.2), stage.kill("c")), at="missed")
    result = stage.train(Recipe(), cancel_after(4), answer("miss", at="voting", step=4, node="b"), lose_c)
    assert (result.state, result.reason) == ("cancelled", None)
    assert result.checkpoint_step == stage.trace.rows()[-1]["step"] + 1


def test_a_call_runs_again_if_its_files_are_lost_with_their_node(proxy, s3_stage, tmp_path):
    def lose_the_uploader(method, path):
        if "/synced/files/" in path and not s3_stage.log("loss"):
            s3_stage.kill(next(worker.node for worker in s3_stage.status().workers if worker.rank == 0))
            return 403
        return None

    proxy.rule = lose_the_uploader
    script = write_script(tmp_path, "prepare(); job.at_end(save)\nfor step in steps(): train(step)")
    assert s3_stage.run(script, nodes="ab").state == "succeeded"
    assert len(s3_stage.log("loss")) == 1
    assert "weight" in s3_stage.output()["model"]


def test_a_full_storage_folder_pauses_no_step_and_costs_one_copy_of_the_state(stage, tmp_path):
    script = write_script(
        tmp_path,
        """
        import resource, threading
        from elastic_agent.checkpoint.staging import Staging
        from elastic_agent.recovery import agent_client

        copies, fill = [], Staging.fill
        Staging.fill = lambda *args: copies.append(None) or fill(*args)
        failed, send = threading.Event(), agent_client.current.send
        agent_client.current.send = lambda said: (send(said), type(said).__name__ == "StorageFailed" and failed.set())
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
        prepare()
        for step in steps(total=40):
            train(step)
            while step.index == 0 and not agent_client.current.save_order:
                time.sleep(0.01)
            if step.index == 1:
                failed.wait()
            if step.index == 39:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
                save(copies=len(copies))
        """,
    )
    result = stage.run(script, nodes="a", **OFTEN)
    assert (result.state, result.checkpoint_step, stage.output()["copies"]) == ("succeeded", 40, 1)
    assert "cannot write to" in stage.said("warning")


def test_a_secret_reaches_neither_log_status_nor_storage(stage, tmp_path):
    stage.node_env = {"a": {"TOKEN": "correct-horse"}}
    script = write_script(tmp_path, "print(os.environ['TOKEN']); raise KeyError(os.environ['TOKEN'])")
    result = stage.run(script, nodes="a", max_failures=0)
    assert "KeyError: '$TOKEN'" in result.reason
    assert "$TOKEN" in stage.said("output")
    assert not [key for key, data in contents(stage.storage).items() if b"correct-horse" in data]


def test_an_error_in_an_adapters_upload_is_the_scripts_failure(stage):
    result = stage.run(JOBS / "two_loops.py", answer("raise", at="upload 4", rank=1), nodes="ab", min_workers=2)
    assert (result.state, result.failures) == ("succeeded", 1)
    assert "ValueError: a bug on rank 1" in stage.said("failure")


def test_an_error_in_a_periodic_upload_is_the_scripts_failure(stage, tmp_path):
    script = write_script(
        tmp_path,
        """
        import time
        from elastic_agent.checkpoint import shards
        shards.write_shard = lambda *_: 1 / 0
        prepare()
        for step in steps():
            train(step)
            time.sleep(0.5)
        """,
    )
    result = stage.run(script, nodes="a", max_failures=0, **OFTEN)
    assert result.state == "failed"
    assert "ZeroDivisionError" in result.reason
    assert "in upload" in result.reason, "The error is the final save's."
