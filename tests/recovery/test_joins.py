"""State that is sent while the holders train, into a newcomer's live tensors, and without what it has already."""

import math
import threading

import pytest
import torch

from elastic_agent.checkpoint import catalog
from tests.jobs.adapter_recipe import EARLY_WRITES, STEPS, WIDTH, plain_pytorch
from tests.rig.scripts import run_alone, write_script
from tests.rig.story import JOBS, Cue, answer, checkpoint, freeze, join, kill, wait_for

SCRIPT = JOBS / "adapter.py"
LAYER = WIDTH * WIDTH * 8


def assert_exact(stage):
    assert stage.result.state == "succeeded"
    torch.testing.assert_close(stage.output(), plain_pytorch(), rtol=0, atol=1e-9)


def layers(stage, node, what="received"):
    return sum(row[what] for row in stage.trace.rows(what) if row["node"] == node) / LAYER


def join_after(node, step):
    """Every rank waits for the next group, so the node joins at this very boundary."""
    return join(node, step=step), answer("await the next group", at="after", step=step, times=math.inf)


def sending_waits_for_a_forward_pass(after):
    """Holds back the transfer that rank 0 begins next, which would never end if the holders waited for it."""
    sending, computing = threading.Event(), threading.Event()

    def hold(stage, visit):
        if visit.step is not None and visit.step >= after and not computing.is_set():
            sending.set()
            wait_for(computing.is_set, "a forward pass during the transfer")

    def release(stage, visit):
        if visit.step > after and wait_for(sending.is_set, "the transfer"):
            computing.set()

    return Cue(hold, at="sending", rank=0, times=math.inf), Cue(release, rank=0, step=after + 1)


def test_holders_train_while_they_send_what_a_newcomer_lacks(stage):
    def offer(stage, visit):
        stage.add("odd")
        wait_for(lambda: "refused" in stage.said("warning"), "a refusal")

    stage.node_env |= {"c": {"DIFFERS": "base"}, "odd": {"DIFFERS": "encoder"}}
    joins = *join_after("b", 1), *join_after("c", 4), *join_after("d", (torn := EARLY_WRITES[1]) - 1)
    waits = [*sending_waits_for_a_forward_pass(after=1), *sending_waits_for_a_forward_pass(after=torn - 1)]
    worked = []
    note = Cue(lambda stage, visit: worked.append((visit.node, visit.step)), times=math.inf)
    stage.run(SCRIPT, Cue(offer, step=0), *joins, *waits, note, nodes="a", max_failures=0)
    assert_exact(stage)
    stage.trace.assert_undisturbed("a", STEPS)
    assert "frozen parameters that the script does not track differ" in stage.said("warning")
    # The adapter, its two moments and its average have changed. Only c's base is wrong.
    assert [layers(stage, node) for node in "bc"] == pytest.approx([4, 5], abs=0.1)
    assert stage.trace.of("b")[0]["step"] + 1 == min(step for node, step in worked if node == "b") == 3
    # The script's write tore d's state, so the holders did that step again, and sent the state after it.
    assert [row["step"] for row in stage.trace.of("a") if row["attempt"]] == [torn]
    assert stage.trace.of("d")[0]["step"] == torn + 1
    assert not stage.log("loss")


@pytest.mark.parametrize("fault", [kill, freeze])
def test_a_half_overwritten_newcomer_never_passes_for_a_fresh_set_up(stage, fault):
    def lose_the_holder(stage, visit):
        if visit.step is not None:
            wait_for(lambda: layers(stage, "b") >= 1, "the first chunks to arrive")
            fault().action(stage, visit)

    # The holder is lost with two chunks still to send, once the newcomer has begun to write.
    cues = join("b", step=3), Cue(lose_the_holder, at="chunk 7", node="a", step=4)
    stage.run(SCRIPT, *cues, nodes="a", heartbeat_timeout=1.5, max_failures=0)
    assert_exact(stage)
    assert "half overwritten" in stage.said("warning")


def test_on_a_resume_every_rank_reads_a_part_and_damage_in_one_part_counts_for_all(stage):
    def damage_and_replace(stage, visit):
        stage.kill_all()
        wait_for(lambda: stage.status().state == "waiting" and not stage.status().world_size, "the job to wait")
        newest = catalog.committed(stage.storage)[0]
        [shard] = catalog.read_manifest(stage.storage, newest).shards
        key, piece = catalog.key_of(newest, shard.file), shard.pieces[-3]
        data = bytearray(stage.storage.get(key))
        data[piece.offset + piece.length // 2] ^= 1
        stage.storage.put(key, bytes(data))
        stage.add(*"bcd")

    cues = *checkpoint(3), *checkpoint(5), Cue(damage_and_replace, step=5)
    stage.run(SCRIPT, *cues, nodes="a", checkpoint_every=0.01, max_failures=0)
    assert_exact(stage)
    assert stage.said("warning").count("Skipped the checkpoint at step 5") == 1
    assert stage.trace.of("d")[0]["step"] in (3, 4)
    # Each of two checkpoints has five layers. What rank 0 has loaded is not sent a second time.
    read = [layers(stage, node, "wanted") for node in "bcd"]
    assert sum(read) == pytest.approx(10, abs=0.2) and max(read) <= 6
    assert max(layers(stage, node) for node in "bcd") < 5


# Nothing in this source shows that the code after the inner loop depends on a forward pass.
HIDDEN = """
from points import point, trace, where

class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        vars(self)["last"] = x
        return super().forward(x)

torch.manual_seed(0)
prepare(Clamped(4, 1))
for step in steps(total=8, global_batch=12, micro_batch=4):  # The third step of an epoch has only two.
    where.update(step=step.index, rank=job.rank, world_size=job.world_size)
    train(step)
    {after}
    trace(step=step.index, world_size=job.world_size)
    point("after")
save()
"""


@pytest.mark.parametrize(("nodes", "after"), [("bc", "pass"), ("b", "job.log(rows=len(model.last))")])
def test_newcomers_that_miss_a_forward_pass_neither_outvote_the_holder_nor_fail(stage, tmp_path, nodes, after):
    def come_back(stage, visit):
        return join(size=2).action(stage, visit) if visit.world_size == 1 else None

    script = write_script(tmp_path, f"import sys; sys.path.append({str(JOBS)!r})\n" + HIDDEN.format(after=after))
    cues = join(*nodes, step=1), Cue(come_back, at="after", rank=0, step=4)
    assert stage.run(script, *cues, nodes="a", max_failures=0).state == "succeeded"
    stage.trace.assert_undisturbed("a", 8)
    assert stage.trace.world_sizes()[-1] == 1 + len(nodes)
    assert ("had no micro-batch" in stage.said("warning")) == (after != "pass")
    assert "hardware" not in stage.said("warning")
    assert run_alone(tmp_path, script)[0] == 0
    torch.testing.assert_close(stage.output(), torch.load(tmp_path / "alone/outputs/result.pt"), rtol=0, atol=1e-9)
