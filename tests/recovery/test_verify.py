import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from elastic_agent.protocol.errors import ElasticError
from elastic_agent.verify.trial import TrialScript
from elastic_agent.verify.verification import Request, compare_runs
from tests.rig.processes import ForkedScript
from tests.rig.scripts import PREAMBLE, write_script

COMMAND = "import typer; from elastic_agent.cli.commands.verify import verify; typer.run(verify)"


@pytest.fixture
def verify(tmp_path):
    """With the rig's processes, which have imported torch already."""

    def run(body, steps=4, ignore=(), whole=False):
        script = write_script(tmp_path, body)
        if whole:
            script.write_text(body)
        request = Request(TrialScript(script.name, tmp_path, [script]), steps, 400, ignore)
        report = compare_runs(request, tmp_path, ForkedScript, ForkedScript, None, run.said.append)
        print(report.text())
        return report

    run.said = []
    return run


def test_each_pass_over_a_step_is_compared(verify):
    report = verify(
        """
        model = job.replicate(nn.Sequential(nn.Linear(4, 33), nn.BatchNorm1d(33), nn.Dropout(), nn.Linear(33, 1)))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        job.track(model=model, optimizer=optimizer)
        for step in steps(total=100, micro_batch=3):
            for _ in range(1 + step.index % 2):
                for x, y in step:
                    step.backward(loss_of(x.float(), y.float()))
                optimizer.step()
            whole = step.gather(lambda batch: model(batch[0].float()))
            step.backward((whole @ whole.T).logsumexp(1).mean())
            optimizer.step()
        """
    )
    assert report.matches
    assert report.gap > 0


@pytest.mark.parametrize(("wrap", "dtype"), [("replicate", "bfloat16"), ("shard", "float32")])
def test_a_correct_script_matches_although_its_sums_are_reordered(verify, wrap, dtype):
    report = verify(
        f"""
        # The first bias has a gradient of pure noise, which AdamW makes into whole updates.
        model = nn.Sequential(nn.Linear(4, 33), nn.BatchNorm1d(33), nn.Dropout(), nn.Linear(33, 1))
        model = job.{wrap}(model.to(torch.{dtype}))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
        warm_up, cosine = LinearLR(optimizer), CosineAnnealingLR(optimizer, 10_000)
        schedule = SequentialLR(optimizer, [warm_up, cosine], [100])
        job.track(model=model, optimizer=optimizer, schedule=schedule)
        began, nanoseconds, norm, losses, seen = time.time(), 0, 0.0, [], 0
        for step in steps(total=10_000, micro_batch=3):
            nanoseconds -= time.monotonic_ns()
            for x, y in step:
                step.backward(loss_of(x.to(torch.{dtype}), y.to(torch.{dtype})))
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            schedule.step()
            losses.append(step.loss)
            seen += 12
            nanoseconds += time.monotonic_ns()
        if job.rank == 0:
            import json
            open("result.json", "w").write(json.dumps(dict(loss=step.loss, runtime=time.time() - began)))
        """,
        ignore=["seen"],
    )
    assert report.matches
    assert report.gap > 0 and report.files == []
    assert [each.variable.name for each in report.lost] == ["losses"]


@pytest.mark.parametrize("nudge", [0, 1e-6])
def test_a_bitwise_job_is_compared_with_no_tolerance(verify, nudge):
    body = f"""
        model = job.replicate(nn.Sequential(nn.Linear(4, 33), nn.BatchNorm1d(33), nn.Dropout(), nn.Linear(33, 1)))
        job.track(model=model, optimizer=(optimizer := torch.optim.AdamW(model.parameters())))
        model[0].weight.register_hook(lambda gradient: gradient * (1 + {nudge} * (job.world_size - 1)))
        for step in steps(micro_batch=2):
            for x, y in step:
                step.backward(loss_of(x.float(), y.float()))
            optimizer.step()
        save()
        """
    report = verify(PREAMBLE.replace("init()", "init(bitwise=True)") + textwrap.dedent(body), whole=True)
    assert "compared to the bit, with no tolerance" in report.text()
    assert (report.matches, report.gap == 0) == (not nudge, not nudge)


def test_all_that_is_left_out_of_track_is_named_even_before_it_has_an_effect(verify):
    report = verify(
        """
        import random

        def main():
            global model
            model = job.replicate(nn.Linear(4, 1))
            optimizer = torch.optim.AdamW(model.parameters())
            cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10_000)
            ema = torch.optim.swa_utils.AveragedModel(model)
            shadow, counts, dice = {}, {"updates": 0}, random.Random(1)
            job.track(model=model)
            for step in steps(total=10_000):
                for x, y in step:
                    step.backward(loss_of(x.float(), y.float()))
                optimizer.step()
                cosine.step()
                ema.update_parameters(model)
                for name, value in model.state_dict().items():
                    shadow[name] = 0.9999 * shadow.get(name, value) + 0.0001 * value
                counts["updates"] += 1
                dice.random()

        main()
        """
    )
    assert not report.matches
    assert (report.divergence.step, report.divergence.phase) == (2, "loss")
    named = {each.variable.name for each in report.lost if each.certain}
    assert named == {"optimizer", "cosine", "ema", "shadow['weight']", "counts['updates']", "dice"}
    assert "cosine (CosineAnnealingLR). Give it to job.track()." in report.text()


def test_state_with_no_effect_yet_is_a_mismatch_and_a_short_script_is_compared_to_its_end(verify):
    report = verify(
        """
        prepare()
        done, each_epoch = 0, torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for step in steps(total=3, micro_batch=12):
            train(step)
            done += 1
        """,
        steps=8,
    )
    assert not report.matches and not report.divergence
    assert report.text().startswith("Mismatch at step 1.") and "done (3 against 2)" in report.text()
    assert [each.name for each in report.dormant] == ["each_epoch"]
    assert "ends after 3 steps" in verify.said[1] and "no resize" in verify.said[2]


def test_what_changes_once_an_epoch_or_in_an_every_call_is_reached(verify):
    report = verify(
        """
        data = TensorDataset(torch.randn(9000, 4).double(), torch.randn(9000, 1).double())
        prepare()
        each_epoch, best, epoch, kept = torch.optim.lr_scheduler.StepLR(optimizer, 1), 1e9, 0, []

        def evaluate():
            global best
            best = min(best, loss_of(*data.tensors).item())
            if job.rank == 0:
                kept.append(f"snapshot-{int(optimizer.state[model.bias]['step'])}.pt")
                torch.save(model.state_dict(), kept[-1])
                if len(kept) > 1:
                    os.remove(kept.pop(0))

        job.every(5000, evaluate)
        for step in steps(total=None, epochs=50):
            train(step)
            if step.index and step.epoch > (step.index - 1) // 3:
                each_epoch.step()
        open("seconds.txt", "w").write(f"It took {time.time()} seconds")
        """,
        steps=8,
    )
    assert {"each_epoch", "best"} <= {each.variable.name for each in report.lost if each.certain}
    assert "snapshot-3.pt (only the disturbed run has it)" in report.text()
    assert "seconds.txt" not in report.text()


def test_a_model_outside_the_scripts_folder_is_not_replaced(verify, tmp_path_factory):
    (real := tmp_path_factory.mktemp("models") / "final.pt").write_text("a week of training")
    with pytest.raises(ElasticError, match=r"about to replace or remove .*final\.pt"):
        verify(f"prepare()\nfor step in steps(): train(step)\ntorch.save(model.state_dict(), {str(real)!r})")
    assert real.read_text() == "a week of training"


def test_a_tiny_update_that_depends_on_the_world_size_shows_at_the_resize(verify):
    report = verify(
        """
        model = job.replicate(nn.Linear(4, 1))
        job.track(model=model)
        for step in steps():
            for x, y in step:
                step.backward(loss_of(x.float(), y.float()))
            model.weight.data -= 1e-4 * job.world_size * model.weight.grad
        """,
        steps=3,
    )
    assert report.text().startswith("Mismatch at step 2, after the resize from 1 worker to 2:\n  model.weight\n")


def test_faint_unseeded_noise_is_found_and_so_is_a_crash_that_only_a_restart_brings(verify):
    report = verify(
        """
        import numpy
        prepare()
        dice = numpy.random.default_rng()
        for step in steps():
            for x, y in step:
                step.backward(loss_of(x + 1e-9 * dice.random(), y))
            if step.index == 0:
                first = step.loss
            job.log(gain=first - step.loss)
        """
    )
    assert (report.divergence.step, report.divergence.phase, report.unseeded) == (0, "repeat", ["dice"])
    assert "failed after the total loss" in report.text() and report.text().endswith("'first' is not defined")
    assert report.text().count("  File ") == 1


@pytest.mark.parametrize(
    ("body", "whole", "message"),
    [
        ("prepare()\nfor step in steps(): train(step); 1 / step.index", False, r"(?s)fails in step 0.*ZeroDivision"),
        ("prepare()\nfor step in steps(): train(step); job.stop()", False, "ends after 1 of the 3 steps"),
        ("print('Nothing')", True, "without a step of job.steps"),
        ("import torch\nwhile True: torch.optim.SGD([torch.ones(1)]).step()", True, "trains with a loop of its own"),
    ],
)
def test_a_script_that_cannot_be_verified_is_told_why(verify, body, whole, message):
    with pytest.raises(ElasticError, match=message):
        verify(body, whole=whole)


def test_the_command_finds_an_order_that_differs_between_processes_and_leaves_nothing(tmp_path):
    for name in ("code", "home", "tmp"):
        (tmp_path / name).mkdir()
    script = write_script(
        tmp_path / "code",
        """
        import subprocess, tempfile
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        tempfile.mkstemp(), open("log.txt", "w")
        classes = list({str(number) for number in range(int(sys.argv[1]))})
        prepare()
        model.register_buffer("classes", torch.tensor([int(name) for name in classes]))
        for step in steps():
            train(step)
        """,
    )
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    env |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}
    command = [sys.executable, "-c", COMMAND, script, "--steps", "3", "--", "30"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "Mismatch at step 0, before it began, with no fault yet:\n  model.classes\n" in done.stdout
    assert list(tmp_path.glob("*/*")) == [script]
    assert not [each for each in psutil.process_iter(["cwd"]) if str(tmp_path) in (each.info["cwd"] or "")]


def test_a_loader_with_a_sampler_and_three_loops(verify):
    """The total loss comes in the second loop, and the third is past the compared steps."""
    report = verify(
        """
        from torch.utils.data import DataLoader, WeightedRandomSampler

        prepare()
        state = job.state(scores=[])
        job.every_epoch(lambda: state.scores.append(job.evaluate(data, score, micro_batch=8)))
        score = lambda batch: {"loss": loss_of(*batch)}
        loader = DataLoader(data, 4, sampler=WeightedRandomSampler(torch.ones(30), 10_000))
        for total in (2, 10_000, 10_000):
            for step in job.steps(loader, global_batch=lambda index: 8 + index % 2, total=total):
                train(step)
            optimizer = torch.optim.AdamW(model.parameters())
            job.track(optimizer=optimizer)
        assert state.scores
        save()
        """,
        steps=6,
    )
    assert report.matches and report.files == []
