"""Horovod scripts: the collectives, recovery in the survivors' own processes, and what is refused."""

import math
import os
import re
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import elastic_agent.horovod as hvd
from elastic_agent.filesync import catalog
from elastic_agent.protocol.errors import UsageError
from tests.jobs.horovod_recipe import GLOBAL_BATCH, SAMPLES, STEPS_PER_EPOCH, build, plain_pytorch
from tests.rig.story import JOBS, Cue, Trace, answer, freeze, kill, replace_all, wait_for

ELASTIC = JOBS / "horovod_elastic.py"


@pytest.fixture(autouse=True)
def alone():
    hvd.init()
    yield
    hvd.shutdown()


def undisturbed_batches(epochs):
    sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        assert sorted(sampler) == list(range(SAMPLES))
        yield from torch.tensor(list(sampler)).view(-1, GLOBAL_BATCH).tolist()


def assert_matches_plain_pytorch(trace, epochs):
    """Every attempt at every step, on every rank, took its share of the step's samples and got the right weights."""
    batches = list(undisturbed_batches(epochs))
    expected = list(plain_pytorch(batches))
    assert {row["step"] for row in trace.rows()} == set(range(len(batches)))
    for row in trace.rows():
        assert row["ids"] == batches[row["step"]][row["rank"] :: row["world_size"]]
        assert row["held_out"] == list(range(6))[row["rank"] :: row["world_size"]]
        assert row["weights"] == pytest.approx(expected[row["step"]], abs=1e-9, rel=0)
    assert trace.rows("final")
    for row in trace.rows("final"):
        assert row["final"] == pytest.approx(expected[-1], abs=1e-9, rel=0)
        assert row["returned"] == {"steps": len(batches)}


def attempts(trace):
    return Counter(row["step"] for row in trace.rows() if row["rank"] == 0)


def after(step, action, awaiting):
    """Every rank has heard from the driver before it ends this step."""
    return (
        Cue(lambda stage, visit: action(stage), at="after", step=step, rank=0),
        answer(awaiting, at="after", step=step, times=math.inf),
    )


def test_collectives_and_the_optimizer_match_plain_pytorch(stage):
    assert stage.run(JOBS / "horovod_collectives.py", min_workers=3, max_failures=0).state == "succeeded"
    assert Counter(row["mismatch"].partition(". Every")[0] for row in stage.trace.rows("mismatch")) == {
        "Rank 0 is at hvd.allreduce(name='loss', op=hvd.Average), "
        "but rank 2 is at hvd.allreduce(name='accuracy', op=hvd.Average)": 3,
        "Rank 0 is at hvd.allreduce(name=None, op=hvd.Average), "
        "but rank 1 is at hvd.allreduce(name=None, op=hvd.Average) with other tensors": 3,
        "Rank 0 is at hvd.broadcast_object(root_rank=0, name=None), but rank 1 is at hvd.barrier()": 3,
    }


def test_an_elastic_script_goes_through_every_kind_of_loss(stage):
    def warn_and_replace(stage):
        stage.warn("b", seconds=120)
        stage.add("e")

    def wait_for_the_checkpoint(stage, visit):
        wait_for(lambda: stage.status().checkpoint_step == 11, "the checkpoint that the notice asked for")

    result = stage.run(
        ELASTIC,
        # The new rank 0 is one commit behind, and the lost rank's samples of that commit are used.
        answer("miss", at="committing", step=1, node="b"),
        Cue(lambda stage, visit: stage.kill("a"), at="committed", step=1, node="c"),
        *after(4, lambda stage: stage.add("d"), "await a generation"),
        freeze(at="backward", step=7, node="c"),
        *after(10, warn_and_replace, "await a save and a generation"),
        Cue(wait_for_the_checkpoint, at="backward", step=12, rank=0),
        replace_all("f", "g", "h", at="backward", step=13),
        kill(at="returning", rank=1),
        args=["4", "commit"],
        min_workers=2,
        heartbeat_timeout=1.5,
        max_failures=0,
    )
    assert (result.state, result.step) == ("succeeded", 16)
    assert_matches_plain_pytorch(stage.trace, epochs=4)
    assert stage.trace.world_sizes()[:4] == [3, 2, 3, 2]
    assert [step for step, count in attempts(stage.trace).items() if count > 1] == [11, 12]
    for node, steps in {"b": range(11), "d": range(5, 13), "e": range(11, 13)}.items():
        assert [row["step"] for row in stage.trace.of(node)] == list(steps)
        assert len({row["pid"] for row in stage.trace.of(node)}) == 1
    assert sorted({row["reset"] for row in stage.trace.rows("reset")})[:4] == [2, 5, 7, 11]
    assert all(len(row["own"]) == 1 for row in stage.trace.rows("reset")), "A state was mixed from several ranks'."
    assert [row["ranks"] for row in stage.trace.rows("final")] == [[0, 1], [0, 1]]


def test_a_replica_that_drifts_is_repaired_in_place_and_in_its_commit(stage):
    cues = answer("drift", at="after", step=0, rank=0), kill(at="backward", step=1, rank=2)
    result = stage.run(ELASTIC, *cues, answer("drift", at="returning", rank=1), args=["1", "commit"], min_workers=2)
    assert (result.state, result.failures) == ("succeeded", 0)
    assert_matches_plain_pytorch(stage.trace, epochs=1)
    assert re.findall(r"rank (\d).* differed .* step (\d)", stage.said("warning")) == [("0", "1"), ("1", "4")]


def test_a_script_that_never_commits_loses_no_step_to_planned_changes_and_a_finished_one_trains_no_further(stage):
    args = ["2", "check_host_updates"]
    grow = after(1, lambda stage: stage.add("c"), "await a generation")
    cancel = after(4, lambda stage: stage.cancel(), "await a save")
    assert stage.run(ELASTIC, *grow, *cancel, nodes="ab", args=args).state == "cancelled"
    assert (attempts(stage.trace), stage.trace.world_sizes()) == (Counter(range(5)), [2, 3])
    earlier = stage.trace.path.read_text()

    result = stage.run(ELASTIC, kill(at="end", rank=1), nodes="abc", args=args, min_workers=2, max_failures=0)
    assert result.state == "succeeded"
    assert attempts(stage.trace) == Counter(range(5, 8))
    earlier += stage.trace.path.read_text()

    assert stage.run(ELASTIC, nodes="ab", args=args).state == "succeeded"
    assert (stage.trace.rows(), len(stage.trace.rows("final"))) == ([], 2)
    stage.trace.path.write_text(earlier + stage.trace.path.read_text())
    assert_matches_plain_pytorch(stage.trace, epochs=2)


def test_a_value_that_cannot_be_stored_is_made_again_and_a_second_elastic_call_is_refused(stage, tmp_path):
    script = tmp_path / "twice.py"
    script.write_text(
        "import elastic_agent.horovod as hvd\n"
        "@hvd.elastic.run\n"
        "def count(state):\n"
        "    print('entered at', state.done)\n"
        "    while state.done < 3:\n"
        "        state.done += 1\n"
        "        state.commit()\n"
        "    return range(state.done)\n"
        "hvd.init()\n"
        "print(count(hvd.elastic.ObjectState(done=0)))\n"
        "count(hvd.elastic.ObjectState(done=0))\n"
    )
    for start in (0, 3):
        result = stage.run(script, nodes="a")
        assert result.state == "failed" and "one hvd.elastic.run function, once" in result.reason
        assert f"entered at {start}" in stage.said() and "range(0, 3)" in stage.said()
        assert "the final checkpoint is its last commit" in stage.said("warning")


def test_a_script_with_no_elastic_function_restarts_from_its_own_save(stage):
    def kill_once_stored(stage, visit):
        wait_for(lambda: any("ckpt/last.pt" in each.files for each in catalog.read(stage.storage)[0]), "the save")
        stage.kill(visit.node)

    cue = Cue(kill_once_stored, step=3, rank=0)
    result = stage.run(JOBS / "horovod_plain.py", cue, min_workers=2, max_failures=0)
    assert (result.state, attempts(stage.trace)) == ("succeeded", Counter([0, 1, 2, 2, 3]))
    expected = list(plain_pytorch(torch.arange(SAMPLES).view(-1, GLOBAL_BATCH)))
    for row in stage.trace.rows():
        assert row["weights"] == pytest.approx(expected[row["step"]], abs=1e-9, rel=0)


def test_torchrun(tmp_path):
    trace = Trace(tmp_path / "trace.jsonl")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "STORY_TRACE": str(trace.path)}
    subprocess.run([*torchrun, f"--master-port={port}", ELASTIC, "1", "commit"], env=env, check=True)
    assert len(trace.rows()) == 2 * STEPS_PER_EPOCH
    assert_matches_plain_pytorch(trace, epochs=1)


def test_the_example_learns(stage):
    example = Path(__file__).parents[2] / "examples/horovod_digits.py"
    result = stage.run(example, nodes="ab", args=["--epochs", "2"])
    assert result.state == "succeeded"
    assert stage.rows()[-1]["accuracy"] > 0.7  # Guessing gives 0.1.
    assert "0.weight" in stage.output("outputs/digits.pt")


def test_restore_goes_back_to_the_commit_however_often_it_is_called():
    model, optimizer, _ = build()
    state = hvd.elastic.TorchState(model, hvd.DistributedOptimizer(optimizer), losses=[])

    def step():
        model(torch.ones(4, dtype=torch.float64)).backward()
        optimizer.step()
        state.losses.append(1.0)

    step()
    state.commit()
    committed = [each.clone() for each in (model[0].weight, optimizer.state[model[0].weight]["exp_avg"])]
    for _ in range(2):
        step()
        model.eval()
        state.restore()
        torch.testing.assert_close([model[0].weight, optimizer.state[model[0].weight]["exp_avg"]], committed)
        assert (state.losses, model.training, model[0].weight.grad) == ([1.0], True, None)


def test_set_epoch_keeps_the_records_only_of_an_epoch_that_was_just_restored():
    sampler = hvd.elastic.ElasticSampler(range(4), shuffle=False)
    sampler.record_indices([0, 2])
    sampler.load_state_dict(sampler.state_dict())
    sampler.set_epoch(0)
    assert list(sampler) == [1, 3]
    sampler.set_epoch(0)
    assert list(sampler) == [0, 1, 2, 3]


def step_an_embedding(**options):
    embedding = torch.nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
    embedding(torch.tensor(1)).backward()
    hvd.DistributedOptimizer(torch.optim.SGD(embedding.parameters(), 1), **options).step()
    return embedding.weight.flatten().tolist()


def test_sparse_gradients_can_be_made_dense():
    assert step_an_embedding(sparse_as_dense=True) == [0, -1]


def wrap(**options):
    return hvd.DistributedOptimizer(build()[1], **options)


REFUSALS = {
    "hvd.join is not supported": lambda: hvd.join(),
    "hvd.SyncBatchNorm is not supported": lambda: hvd.SyncBatchNorm(3),
    "hvd.ProcessSet is not supported": lambda: hvd.ProcessSet([0]),
    "hvd.alltoall is not supported": lambda: hvd.alltoall(torch.ones(1)),
    "hvd.elastic.State is not supported": lambda: hvd.elastic.State,
    "comm= or process_sets=": lambda: hvd.init([0, 1]),
    "hvd.Adasum is not supported": lambda: wrap(op=hvd.Adasum),
    "needs op=hvd.Average": lambda: wrap(op=hvd.Sum, gradient_predivide_factor=2),
    "Wrap it once": lambda: hvd.DistributedOptimizer(wrap()),
    "LBFGS": lambda: hvd.DistributedOptimizer(torch.optim.LBFGS(build()[0].parameters())),
    "sparse_as_dense=True": step_an_embedding,
    "sparse tensors": lambda: hvd.allreduce(torch.ones(1).to_sparse()),
    "takes tensors, not a float": lambda: hvd.allreduce(1.0),
    "does not support torch.bool": lambda: hvd.allreduce(torch.tensor(True)),
    "either op= or average=": lambda: hvd.allreduce(torch.ones(1), average=True, op=hvd.Sum),
    "has no gradient": lambda: hvd.allreduce(torch.ones(1, requires_grad=True), op=hvd.Max).backward(),
    "root_rank=1, but the world size is 1": lambda: hvd.broadcast(torch.ones(1), 1),
    "when.value is a range, which cannot be saved": lambda: hvd.elastic.ObjectState(when=range(3)),
    "a value named 'commit'": lambda: hvd.elastic.ObjectState(commit=3),
    "Mine overrides sync": lambda: type("Mine", (hvd.elastic.TorchState,), {"sync": lambda self: None}),
    "TorchState or ObjectState first, not a dict": lambda: hvd.elastic.run(print)({}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(UsageError, match=message):
        REFUSALS[message]()


def test_scripts_can_probe_for_features():
    assert (hasattr(hvd, "join"), hvd.gloo_enabled(), hvd.mpi_threads_supported()) == (False, True, False)
    hvd.shutdown()
    with pytest.raises(ValueError, match=r"Call hvd\.init"):
        hvd.rank()


def test_mpirun_is_refused_since_it_would_train_separate_copies(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    with pytest.raises(UsageError, match="OMPI_COMM_WORLD_SIZE is 4"):
        hvd.init()
