"""The real Lightning on nodes with no shared disk. Only the scripts import it."""

import csv
import itertools
import math
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch

from elastic_agent.checkpoint import catalog
from elastic_agent.cli.commands.export import export
from elastic_agent.control import hangs
from elastic_agent.jobstore import runs
from tests.jobs.frameworks.lightning_recipe import dataset, network, optimizer_and_schedules, plain_pytorch
from tests.rig.processes import ForkedScript
from tests.rig.story import JOBS, Cue, Trace, answer, freeze, grow, join, kill, notice, replace_all, wait_for

SCRIPTS, FIXTURES = JOBS / "frameworks", JOBS.parent / "fixtures"
PRELOAD = ("lightning", "pytorch_lightning", "tensorboardX")


@pytest.fixture
def stage(stage):
    stage.preload = PRELOAD
    return stage


def on_rank_0(stage, fact):
    return [row for row in stage.trace.rows(fact) if row["rank"] == 0]


def samples(rows, epoch):
    """Of the last attempt at each step."""
    steps = {(row["step"], row["rank"]): row["ids"] for row in rows if row["epoch"] == epoch}
    return sorted(index for ids in steps.values() for index in ids)


def assert_succeeded(stage):
    assert (stage.result.state, stage.result.failures) == ("succeeded", 0)
    assert "was replaced" not in stage.said("warning")


def assert_weights(row, weights):
    final = {name: torch.tensor(value, dtype=torch.float64) for name, value in row["final"].items()}
    torch.testing.assert_close(final, dict(weights), rtol=0, atol=1e-9)


def shrink(step):
    def action(stage, visit):
        stage.scale(1, visit.world_size - 1)
        return "await the next group"

    return Cue(action, at="after", step=step, rank=0)


def replace_with_notice(new, **where):
    """Cues that give a notice, which brings a checkpoint, and a step later the node that takes the worker's place."""

    def warn(stage, visit):
        stage.warn(visit.node, seconds=600)
        return "await a request to stop"

    def add(stage, visit):
        stage.add(new)
        return "await the next group"

    return Cue(warn, **where), Cue(add, **where | {"step": where["step"] + 1})


def miss_a_commit_point(step, number=0):
    """Cues that kill rank 2 once it has passed the step's commit point of this number, which rank 1 then has not."""
    visits, missed = [], threading.Event()

    def count(stage, visit):
        if visit.rank == 1 and not missed.is_set():
            visits.append(visit)
            return "miss" if len(visits) == number + 1 else None

    def lose(stage, visit):
        missed.set()
        stage.kill(next(row["node"] for row in reversed(stage.trace.rows()) if row["rank"] == 2))

    points = "closing", "closing a call", "voting"
    return *(Cue(count, at=at, step=step, times=math.inf) for at in points), Cue(lose, at="missed", step=step)


def assert_kept_their_processes(stage, nodes):
    assert [len({row["pid"] for row in stage.trace.of(node)}) for node in nodes] == [1] * len(nodes)


def assert_no_step_redone(stage, but=()):
    """No process finishes a step twice, and no step is finished again later, but those that a total loss undid."""
    steps = [row["step"] for row in stage.trace.rows()]
    assert [now for before, now in itertools.pairwise(steps) if now < before] == list(but)
    for fact in ("step", "hook", "validated"):
        events = [(row["pid"], row["first"], str(row[fact])) for row in stage.trace.rows(fact)]
        assert len(events) == len(set(events))


def under_plain_python(folder, *args, script="lightning_variants.py"):
    trace, command = Trace(folder / "alone.jsonl"), [str(SCRIPTS / script), *args]
    code, output = ForkedScript(command, {"STORY_TRACE": str(trace.path)}, folder, PRELOAD).wait()
    assert code == 0, output
    return trace


def assert_one_run(stage, folder, epoch_ends, finishers):
    """Hooks, callbacks, logs and metrics are as if nothing had happened."""
    steps = epoch_ends[-1]
    assert stage.result.step == steps
    assert sorted({row["validated"] for row in stage.trace.rows("validated")}) == epoch_ends
    saves = [(row["saved"], row["at"]) for row in stage.trace.rows("saved") if row["saved"] != "tested.ckpt"]
    assert len(saves) == len(set(saves))
    batches = max(row["hook"][1] for row in stage.trace.rows("hook")) + 1
    assert all(row["calls"] == row["hook"][0] * batches + row["hook"][1] + 1 for row in stage.trace.rows("hook"))
    assert [row["step"] for row in stage.rows() if "loss" in row] == list(range(1, steps + 1))
    assert [row["step"] for row in stage.rows() if "error" in row] == epoch_ends
    # Sums count each of the 7 held-out samples once, and a training metric still adds up the ranks.
    assert {count for row in stage.trace.rows("counted") for count in row["counted"]} == {7}
    assert {row["ranks"] / row["of"] for row in stage.trace.rows("ranks")} == {1}

    [best] = {row["weights"] for row in stage.trace.rows() if row["step"] == epoch_ends[1] - 1}
    assert [(row["tested"], row["loaded"]) for row in stage.trace.rows("final")] == [(best, best)] * finishers

    [logs], [boards] = (
        list(stage.download(folder / "download").glob("logs/*/*")),
        list(folder.glob("download/b*/*/*")),
    )
    assert logs.name == boards.name == "version_0"
    assert list(boards.glob("events.*"))
    names = sorted(path.name for path in logs.glob("checkpoints/*"))
    assert names == [f"epoch=1-step={epoch_ends[1]}.ckpt", "last.ckpt"]
    rows = list(csv.DictReader((logs / "metrics.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in rows if row["loss"]] == list(range(steps))
    assert [row["score"] for row in rows if row["score"]] == ["1.0", "3.0", "2.0"]
    assert sum(bool(row["tested"]) for row in rows) == 1


def test_an_unchanged_script_through_a_kill_a_notice_joins_and_total_losses(stage, tmp_path):
    # A step has two batches. The first join is exactly at the end of the first epoch.
    cues = kill(step=2, rank=0), join("c", step=7), *replace_with_notice("d", at="after", step=10, rank=0)
    cues += replace_all("e", "f", step=14), replace_all("g", "h", at="fitted")
    stage.run(SCRIPTS / "lightning_fit.py", *cues, nodes="ab", args=("lightning.pytorch", "unchanged"), max_workers=2)
    assert_succeeded(stage)
    assert stage.trace.world_sizes() == [2, 1, 2]
    assert_kept_their_processes(stage, "abcd")
    assert_no_step_redone(stage, but=[11])
    assert samples(stage.trace.rows(), 2) == list(range(96))
    stage.trace.assert_replicas_agree()
    # Early stopping ends it after 3 epochs of 5, and the loss after fit() trains no further.
    assert_one_run(stage, tmp_path, [8, 16, 24], finishers=2)
    weights, rates = plain_pytorch(samples=96, epochs=5, shuffle=True, stop_after=3)
    for row in stage.trace.rows():
        assert row["lr"] == pytest.approx(rates[row["step"]], abs=1e-15)
    for row in stage.trace.rows("final"):
        assert_weights(row, weights)


def test_thawed_layers_are_reduced_and_stay_thawed_while_the_job_outgrows_its_first_size(stage, tmp_path):
    [expected] = under_plain_python(tmp_path, "thawing").rows("final")
    cues = join("c", step=5), kill(step=9, rank=0)
    stage.run(SCRIPTS / "lightning_variants.py", *cues, nodes="ab", args=("thawing",), max_workers=3)
    assert_succeeded(stage)
    assert stage.trace.world_sizes() == [2, 3, 2]
    assert_kept_their_processes(stage, "abc")
    assert [row["final"] for row in stage.trace.rows("final")] == [pytest.approx(expected["final"], abs=1e-9)] * 2


def test_metrics_and_running_statistics_go_through_a_shrink(stage):
    """Two workers share three batches, so one of them runs padding."""
    stage.run(SCRIPTS / "lightning_variants.py", shrink(step=1), shrink(step=5), nodes="abc", args=("measured",))
    assert_succeeded(stage)
    assert_kept_their_processes(stage, "abc")
    assert stage.trace.world_sizes() == [3, 2, 1]
    assert [row["measured"] for row in stage.trace.rows("measured")] == [[48, list(range(48)), 0]] * 3

    torch.manual_seed(0)
    net = network().insert(2, torch.nn.BatchNorm1d(8).double())
    optimizer, warm_up, decay = optimizer_and_schedules(net, 8)
    for epoch in range(2):
        for step, batch in enumerate(torch.arange(48).split(12), 4 * epoch + 1):
            optimizer.zero_grad()
            for rank in range(3):
                _, x, y = dataset(48)[batch[rank::3]]
                net[2].track_running_stats = rank == 0
                ((net(x) - y).square().sum() / step / 3).backward()
            optimizer.step()
            warm_up.step()
        decay.step()
    [row] = stage.trace.rows("final")
    assert_weights(row, {name: value.double() for name, value in net.state_dict().items()})


def test_export_gives_rank_0s_model_although_each_rank_has_its_own_running_statistics(stage, tmp_path):
    stage.run(SCRIPTS / "lightning_variants.py", nodes="ab", min_workers=2, args=("measured",))
    export("job", stage.location, file := tmp_path / "model.pt", None, [], False)
    [row] = [row for row in stage.trace.rows("final") if row["node"] == on_rank_0(stage, "loss")[0]["node"]]
    assert_weights(row, {name.removeprefix("net."): value.double() for name, value in torch.load(file).items()})


def test_a_schedule_that_is_sized_by_hand_keeps_the_job_at_its_world_size(stage):
    def add(stage, visit):
        stage.add("c")
        return "await a request to stop"

    stage.run(SCRIPTS / "lightning_variants.py", Cue(add, step=1, rank=0), nodes="ab", args=("sized_by_hand",))
    assert_succeeded(stage)
    assert "The script makes its learning rate schedule according to the world size" in stage.said("warning")
    assert "works out its learning rate schedule from the world size" in stage.said()
    assert [row["lr"] for row in on_rank_0(stage, "lr")] == pytest.approx([0.1 * (1 - step / 6) for step in range(6)])


@pytest.mark.parametrize("folder", ["format2", "format3"])
def test_a_stored_job_resumes_mid_epoch_at_another_world_size(stage, tmp_path, monkeypatch, folder):
    monkeypatch.setattr(runs, "STATUS_PERIOD", 0.2)
    shutil.copytree(FIXTURES / folder / "lightning", Path(stage.location, "job"))
    stage.run(FIXTURES / "lightning_regression.py", nodes="a")
    assert_succeeded(stage)
    assert [row["step"] for row in stage.trace.rows()] == [6, 7]
    [row] = stage.trace.rows("final")
    assert_weights(row, plain_pytorch(samples=48, epochs=2, shuffle=True)[0])
    assert row["best"] == [f"net.{name}" for name in row["final"]]
    [log] = stage.download(tmp_path / "download").glob("logs/*/*/metrics.csv")
    assert [int(row["step"]) for row in csv.DictReader(log.read_text().splitlines())] == list(range(8))


def test_a_finished_job_of_the_last_release_can_be_exported_once_it_is_resumed(stage, tmp_path):
    shutil.copytree(FIXTURES / "format2/lightning-finished", Path(stage.location, "job"))
    stage.run("tests.fixtures.lightning_regression", nodes="ab", min_workers=2, module=True)
    assert_succeeded(stage)
    assert stage.trace.rows() == []
    export("job", stage.location, file := tmp_path / "model.pt", None, [], False)
    weights = {name.removeprefix("net."): value.tolist() for name, value in torch.load(file).items()}
    assert_weights({"final": weights}, plain_pytorch(samples=48, epochs=2, shuffle=True)[0])

    stage.run("tests.fixtures.lightning_regression", nodes="c", module=True)
    assert_succeeded(stage)
    assert [row["final"] for row in stage.trace.rows("final")] == [weights]
    assert [each.step for each in catalog.committed(stage.storage)] == [8]


def test_the_exact_level_matches_plain_pytorch_wherever_a_worker_is_lost(stage, tmp_path):
    cues = (
        kill(step=1, rank=0),
        freeze(step=3, rank=1),
        *miss_a_commit_point(step=4, number=3),  # It is the one that begins the next step.
        kill(at="reducing", step=5, rank=1),
        kill(at="validating", step=7, rank=1),
        join("g", "h", step=9),
        kill(at="transfer", node="g"),
        kill(at="saving", step=15, rank=0),
        join("i", step=17),
        kill(at="gathering", step=23, rank=1),
    )
    stage.run(SCRIPTS / "lightning_fit.py", *cues, nodes="abcdefz", args=("pytorch_lightning", "exact"))
    assert_succeeded(stage)
    assert stage.trace.world_sizes() == [7, 6, 5, 4, 3, 2, 3, 2, 3]
    assert_kept_their_processes(stage, "abcdefhi")
    assert_no_step_redone(stage)
    weights, rates = plain_pytorch(samples=90, epochs=3)
    for row in stage.trace.rows():
        assert row["lr"] == pytest.approx(rates[row["step"]], abs=1e-15)
    stage.trace.assert_replicas_agree()
    net, (_, x, y) = network(), dataset(7, seed=1).tensors
    net.load_state_dict(weights)
    for row in stage.trace.rows("final"):
        assert_weights(row, weights)
        assert row["error"] == pytest.approx(torch.nn.functional.mse_loss(net(x), y).item())
    assert_one_run(stage, tmp_path, [8, 16, 24], finishers=2)


def test_two_optimizers_and_a_split_validation_go_on_in_place_until_a_broadcast_loses_its_source(stage):
    cues = kill(at="second half", step=1, rank=0), kill(at="validating", step=3, rank=1)
    cues += (kill(at="choosing", step=7, rank=0),)
    stage.run(SCRIPTS / "lightning_variants.py", *cues, nodes="abcd", args=("by_hand",))
    assert_succeeded(stage)
    assert_no_step_redone(stage, but=[0])
    assert "because the lost worker was the source of a broadcast" in stage.said()
    assert [(row["seen"], row["mean"]) for row in stage.trace.rows("seen")] == [(list(range(12)), 5.5)] * 6

    torch.manual_seed(0)
    net = network()
    optimizers = [torch.optim.SGD(net[at].parameters(), lr=0.1, momentum=0.9) for at in (0, 3)]
    for epoch in range(2):
        for batch in torch.randperm(48, generator=torch.Generator().manual_seed(epoch)).split(12):
            for optimizer in optimizers:
                net.zero_grad()
                torch.nn.functional.mse_loss(net(dataset(48)[batch][1]), dataset(48)[batch][2]).backward()
                optimizer.step()
    [row] = stage.trace.rows("final")
    assert_weights(row, net.state_dict())


def test_a_hook_that_has_used_the_world_size_or_changed_the_model_does_not_go_on_after_a_loss(stage):
    cues = kill(at="reducing", step=1, rank=1), kill(at="gathering", step=3, rank=1)
    stage.run(SCRIPTS / "lightning_variants.py", *cues, nodes="abc", args=("hasty",))
    assert_succeeded(stage)
    assert "Hasty.on_train_batch_end had read the world size" in stage.said()
    assert "interrupted in on_train_epoch_end" in stage.said()
    assert all(row["mean"] == pytest.approx(1) for row in stage.trace.rows("mean"))
    assert [row["final"] for row in stage.trace.rows("final")] == [2]


def test_newcomers_carry_on_averaged_weights_running_statistics_and_a_curriculum(stage, tmp_path):
    [expected] = under_plain_python(tmp_path, "averaged_exactly", script="lightning_habits.py").rows("final")
    cues = join("c", step=7), kill(step=9, rank=0), kill(at="after", step=10, rank=0)
    cues += join("d", step=12), kill(at="after", step=14, rank=0)
    stage.run(SCRIPTS / "lightning_habits.py", *cues, nodes="ab", args=("averaged_exactly",))
    assert_succeeded(stage)
    assert_kept_their_processes(stage, "abcd")
    assert [row["step"] for row in stage.rows() if "loss" in row] == list(range(1, 18))
    [row] = stage.trace.rows("final")
    assert_weights(row, {name: torch.tensor(at, dtype=torch.float64) for name, at in expected["final"].items()})


def test_monitors_random_numbers_and_the_global_batch_hold_through_three_fits(stage):
    def terminate(stage, visit):
        os.kill(visit.pid, signal.SIGTERM)
        return "await a request to stop"

    def allow_four(stage, visit):
        stage.scale(1, 4)

    _, replace = replace_with_notice("d", at="after", step=0, rank=0)
    cues = Cue(terminate, at="after", step=0, rank=1), replace, Cue(allow_four, step=3, rank=0), join("e", step=3)
    cues += kill(step=101, rank=1), kill(step=103, rank=0), kill(step=202, rank=1)
    stage.run(SCRIPTS / "lightning_habits.py", *cues, nodes="abc", args=("several",), max_workers=3)
    assert_succeeded(stage)
    assert "says SIGTERM" in stage.said("notice")
    assert {tuple(row["watched"]) for row in stage.trace.rows("watched")} == {(48, 5.5)}
    assert len({(row["at"], row["drawn"]) for row in stage.trace.rows("drawn")}) == 8
    assert_no_step_redone(stage, but=[100, 200])
    assert "may lack something that the script sets up only on rank 0" in stage.said()
    assert "follows 'total', and the lost worker had a part of that value" in stage.said()
    assert {row["first"] for row in stage.trace.rows("final")} == {0, 100, 200}
    for row in stage.trace.rows("final"):
        assert_weights(row, plain_pytorch(samples=48, epochs=2, shuffle=True)[0])


def test_only_the_rank_that_hangs_in_its_training_step_is_restarted(stage, monkeypatch):
    monkeypatch.setattr(hangs, "timeout", lambda state: 2.0)
    cue = answer("hang", step=2, node="b")
    stage.run(SCRIPTS / "lightning_habits.py", cue, min_workers=3, args=("fit",))
    assert stage.result.state == "succeeded"
    assert_kept_their_processes(stage, "ac")
    assert len(stage.trace.rows("final")) == 3
    for row in stage.trace.rows("final"):
        assert_weights(row, plain_pytorch(samples=48, epochs=2, shuffle=True)[0])


def test_a_sharded_model_is_resized_by_restarts_from_sharded_checkpoints(stage):
    cues = notice(step=1, rank=0), grow("d", step=4)
    stage.run(SCRIPTS / "lightning_variants.py", *cues, nodes="abc", args=("sharded",))
    assert_succeeded(stage)
    assert stage.trace.world_sizes() == [3, 2, 3]
    assert_no_step_redone(stage)
    weights, _ = plain_pytorch(samples=48, epochs=2)
    assert len(stage.trace.rows("final")) == 3
    for row in stage.trace.rows("final"):
        assert_weights(row, weights)
    manifest = catalog.read_manifest(stage.storage, catalog.committed(stage.storage)[0])
    assert all(each.sharded for each in manifest.layout.tensors if each.name.startswith("model."))


def test_unequal_nodes_fabric_other_strategies_and_other_loaders_in_one_script(stage):
    stage.slots = {"a": 2}

    # The stream's shards suit only two workers, so the job waits for the second of the new nodes.
    def replace(stage):
        wait_for(lambda: stage.status().state == "waiting" and stage.status().checkpoint_step == 14, "a second node")
        stage.add("d")

    def add_one(stage, visit):
        stage.add("c")
        stage.meanwhile(replace)

    cues = shrink(step=2), Cue(add_one, step=101, rank=0), notice(step=101, rank=0)
    stage.run(SCRIPTS / "lightning_variants.py", *cues, nodes="ab", args=("unchanged",), max_workers=3)
    assert_succeeded(stage)
    assert stage.trace.world_sizes() == [3, 2]
    stage.trace.assert_replicas_agree()
    assert sorted(index for row in stage.trace.rows("fabric") for index in row["fabric"]) == list(range(24))
    assert len({row["digest"] for row in stage.trace.rows("fabric")}) == 1
    # Two ranks that ended the first fit, and two pairs that found it finished.
    drawn = [row["drawn"] for row in stage.trace.rows("drawn")]
    assert drawn == drawn[:1] * 6
    assert {row["bucket"] for row in stage.trace.rows("bucket")} == {7}
    first, second = ([row for row in stage.trace.rows() if row["first"] == first] for first in (0, 100))
    # Two workers share three batches, so one of them runs the first again with no weight.
    assert [set(samples(first, epoch)) for epoch in range(3)] == [set(range(48))] * 3
    assert sorted({row["lr"] for row in first}) == pytest.approx([0.001, 0.01])
    assert samples(second, 0) == list(range(48))
    assert stage.result.step == 12 + 6
    assert [row["whole"] < 1e-6 for row in stage.trace.rows("whole")] == [True]
    assert "does not split this training loader" not in stage.said("warning")


def test_shuffling_dropout_and_limits_are_as_under_plain_python(stage, tmp_path):
    alone = under_plain_python(tmp_path, "exact")
    stage.run(SCRIPTS / "lightning_variants.py", kill(step=4, rank=0), nodes="ab", args=("exact",))
    assert_succeeded(stage)
    assert stage.trace.world_sizes() == [2, 1]
    assert [len(set(samples(alone.rows(), epoch))) for epoch in range(3)] == [40, 40, 30]
    assert samples(alone.rows(), 0) != samples(alone.rows(), 1)
    assert [row["validated"] for row in on_rank_0(stage, "validated")] == [3, 6, 9]
    [expected], found = alone.rows("final"), stage.trace.rows("final")
    assert [row["final"] for row in found] == [pytest.approx(expected["final"], abs=1e-9)]
    assert [row["error"] for row in found] == [pytest.approx(expected["error"], abs=1e-9)]


def test_the_scripts_own_checkpoints_resume_exactly(tmp_path):
    trace = under_plain_python(tmp_path, "own_checkpoints")
    assert [row["step"] for row in trace.rows()] == [step for first in (0, 2, 3, 3) for step in range(first, 6)]
    for row in trace.rows("final"):
        assert_weights(row, plain_pytorch(samples=48, epochs=2, steps_per_epoch=3)[0])


@pytest.fixture(scope="module")
def generations(tmp_path_factory):
    return under_plain_python(tmp_path_factory.mktemp("generations"), script="lightning_generations.py")


def of(trace, case, fact):
    return [row[fact] for row in trace.rows(fact) if row.get("case") == case]


@pytest.mark.parametrize(
    ("case", "count"), [("accumulating", 48), ("limited", 12), ("stateful", 6), ("manual", 48), ("stream", 48)]
)
def test_more_kinds_of_loader_go_on_mid_epoch(generations, case, count):
    assert sorted(index for ids in of(generations, case, "ids") for index in ids) == list(range(count))


@pytest.mark.parametrize("case", ["subset", "own generator"])
def test_a_random_sampler_draws_an_interrupted_epoch_the_same_again(generations, case):
    order = [index for ids in of(generations, case, "ids") for index in ids]
    assert sorted(order[:48]) == sorted(order[48:]) == list(range(48))
    assert order[:48] != order[48:]


@pytest.mark.parametrize("level", ["unchanged", "exact"])
def test_draws_after_a_fit_do_not_depend_on_restarts(generations, level):
    undisturbed, finished = of(generations, f"{level} draw", "drawn")
    assert [undisturbed] == [finished] == of(generations, f"{level} draw after a restart", "drawn")


def cosine(peak, steps, total):
    """The rates that Lightning's hook sees."""
    return pytest.approx([peak * (1 + math.cos(math.pi * step / total)) / 2 for step in steps])


def test_batch_sizes_and_lengths_that_follow_the_world_size_change_nothing(generations):
    assert of(generations, "derived", "lr") == cosine(0.1, range(12), 12)
    steps = [sorted(ids) for ids in of(generations, "derived", "ids")]
    assert steps == [list(range(first, first + 8)) for first in range(0, 48, 8)] * 2


def test_dropout_hooks_attributes_and_epoch_means_are_as_with_no_restart(generations):
    assert of(generations, "restless", "weights") == of(generations, "calm", "weights")
    assert of(generations, "restless", "state") == [pytest.approx(each) for each in of(generations, "calm", "state")]
    assert len(of(generations, "calm", "state")) == 9
    assert of(generations, "augmented", "weights") == of(generations, "augmented calm", "weights")


def test_averaged_weights_a_curriculum_and_resampled_epochs_are_as_with_no_restart(generations):
    [expected] = of(generations, "averaged calm", "final")
    assert of(generations, "averaged", "final") == [expected]
    assert len(of(generations, "resampled calm", "weights")) == 6
    assert of(generations, "resampled", "weights") == of(generations, "resampled calm", "weights")


def test_scripts_whose_batches_cannot_be_split_name_their_world_sizes(generations):
    cases = "normalised", "stream", "momentum", "calm"
    assert [of(generations, case, "sizes")[:1] for case in cases] == [[[1]], [[1]], [[1]], []]


@pytest.mark.parametrize(
    ("loss", "splits"),
    [("two means", True), ("classes", True), *((loss, False) for loss in ("sum", "root", "masked", "pairs", "skips"))],
)
def test_only_a_mean_over_samples_lets_the_job_outgrow_its_first_size(generations, loss, splits):
    assert of(generations, loss, "sizes")[:1] == ([] if splits else [[1]])


def test_collecting_a_checkpoint_is_not_taken_for_a_hang(generations):
    assert of(generations, "collecting", "excuse")[-1] == "waiting"


def test_a_trainer_can_be_pickled_while_it_fits(generations):
    assert of(generations, "pickling", "copied") == ["lightning.pytorch.strategies.ddp"]


def test_a_new_submissions_rate_and_length_take_effect(generations):
    rates = of(generations, "rate", "lr")
    assert (rates[:2], rates[2:]) == (cosine(0.1, range(2), 6), cosine(0.01, range(2, 6), 6))
    [said] = of(generations, "rate", "said")
    assert "optimizer.lr is 0.01, not 0.1" in said and "optimizer.weight_decay is 0.25, not 0" in said
    assert of(generations, "longer", "lr")[6:] == cosine(0.1, range(6, 12), 12)


def test_a_smaller_batch_with_more_accumulation_goes_on_with_the_same_steps(generations):
    assert of(generations, "memory", "lr") == cosine(0.1, range(12), 12)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("finished", "has no more steps to take"),
        ("dropout", "dropout is 0.5, not 0"),
        ("argument", "the arguments are '--width=1', not '--width=0'"),
        ("data", "The training data differs"),
        ("batch", "saved with 8 samples a step"),
        ("stream's batch", "saved with batches of [8], and they are now of [4]"),
        ("diverging", "not finite after step 6: model.net.0.weight holds NaN. The last good checkpoint is at step 2."),
    ],
)
def test_what_cannot_go_on_is_refused(generations, case, words):
    [refusal] = of(generations, case, "refusal")
    assert words in refusal


def test_a_finished_job_takes_new_arguments_if_a_further_fit_trains(generations):
    assert of(generations, "argument of a new fit", "refusal") == []
    assert of(generations, "argument of a new fit", "step") == [0, 0]


def test_a_script_that_moves_into_a_dated_folder_finds_its_best_checkpoint(generations):
    [found] = of(generations, "dated", "found")
    assert found.endswith("dated-1/outputs/day-0/logs/lightning_logs/version_0/checkpoints/epoch=0-step=2.ckpt")


def test_folders_named_after_the_time_stay_the_first_generations(generations):
    [row] = generations.rows("best")
    best, logs = Path(row["best"]), Path(row["logs"])
    assert best.parts[-3:] == ("stamped-1", "best-0", "epoch=0-step=2.ckpt")
    assert list(best.parent.iterdir()) == [best]
    assert logs.parts[-4:] == ("stamped-1", "logs-0", "name-0", "v0")
    rows = csv.DictReader((logs / "metrics.csv").read_text().splitlines())
    assert [row["error"] for row in rows] == ["0.0", "1.0", "2.0"]


def test_refusals(stage):
    stage.run(SCRIPTS / "lightning_refusals.py", nodes="a")
    assert_succeeded(stage)
    assert [row for row in stage.trace.rows("refusal") if row["words"] not in row["refusal"]] == []
