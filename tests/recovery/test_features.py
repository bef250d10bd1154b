"""What scripts do besides the plain loop gives the same model on three workers as alone."""

import textwrap

import pytest
import torch

from tests.rig.scripts import run_alone, write_script

# One worker dies in step 2, and its restarted process takes the state from its peers.
LOOP = """
    def run(each, **options):
        for step in steps(**options):
            if step.index == 2 and job.rank == 2 and not os.path.exists(died := __file__ + ".died"):
                open(died, "w").close()
                os.kill(os.getpid(), 9)
            each(step)
"""

FEATURES = {
    "a micro-batch with no backward": """
        def each(step):
            for x, y in step:
                if x[0, 0] > 0:
                    step.backward(loss_of(x, y))
            optimizer.step()
        prepare(); run(each); save()
    """,
    "a parameter that is unfrozen later": """
        def each(step):
            if step.index == 1:
                model[0].requires_grad_(True)
            train(step)
        prepare(nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))); run(each); save()
    """,
    "buffers of other kinds": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2))
                self.register_buffer("mean", torch.zeros(4))
                self.register_buffer("least", torch.tensor(torch.inf))
                self.register_buffer("seen", torch.tensor(0))
                self.register_buffer("mask", torch.tensor([0, -torch.inf]))
            def forward(self, x):
                self.mean.data.lerp_(x.mean(0), 0.1)
                self.least = torch.minimum(self.least, x.min())
                self.seen += len(x)
                return (self.layer(x - self.mean) + self.mask).exp().sum(1, keepdim=True)
        prepare(Net()); run(train); assert model.seen == 60 and model.least.isfinite(); save()
    """,
    "two models and an average of one": """
        second = job.replicate(nn.Linear(1, 1).double())
        prepare(second=second)
        optimizer.add_param_group({"params": second.parameters()})
        average = torch.optim.swa_utils.AveragedModel(model)
        job.track(average=average)
        def each(step):
            for x, y in step:
                step.backward((second(model(x)) - y + model(-x)).square().mean())
            optimizer.step()
            average.update_parameters(model)
        run(each); save(second=second.state_dict(), average=average.state_dict())
    """,
    "a collate function in background processes": """
        def collate(samples):
            x, y = map(torch.stack, zip(*samples))
            return {"x": x + torch.rand(()), "y": y}
        def each(step):
            for batch in step:
                step.backward(loss_of(**batch))
            optimizer.step()
        prepare(); run(each, collate_fn=collate, num_workers=1); save()
    """,
    "a scheduler and a stop driven by evaluation": """
        prepare()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        job.track(plateau=plateau)
        def evaluate():
            plateau.step(loss_of(*data.tensors).item())
            if optimizer.param_groups[0]["lr"] < 2e-5 and job.rank == 0:
                job.stop()
        job.every(1, evaluate)
        job.at_end(lambda: save(epochs=plateau.last_epoch))
        run(train, total=50); assert plateau.last_epoch == 5
    """,
    "every collective": """
        def talk():
            size, one = job.world_size, torch.ones(1)
            dist.all_reduce(total := one.clone()); assert total == size
            dist.broadcast(root := one * job.rank, size - 1); assert root == size - 1
            dist.reduce(total := one.clone(), 0); assert job.rank or total == size
            dist.all_gather(parts := [one * 0 for _ in range(size)], one * job.rank); assert parts == list(range(size))
            dist.all_gather_into_tensor(flat := torch.zeros(size), one * job.rank); assert flat.tolist() == parts
            dist.gather(one, None if job.rank else parts); assert job.rank or sum(parts) == size
            dist.scatter(mine := one * 0, None if job.rank else parts); assert mine == 1
            dist.reduce_scatter_tensor(mine, torch.ones(size)); assert mine == size
            dist.all_to_all_single(flat, torch.ones(size) * job.rank); assert flat.tolist() == list(range(size))
            dist.all_gather_object(names := [None] * size, str(job.rank)); assert names[-1] == str(size - 1)
            dist.all_reduce(total := one.clone(), async_op=True).wait(); assert total == size
            if size > 1 and job.rank < 2:
                dist.recv(mine, 0) if job.rank else dist.send(one * 7, 1); assert mine == (7 if job.rank else size)
            dist.barrier()
        prepare(); job.every(1, talk); run(train); talk(); save(); dist.destroy_process_group()
    """,
}


def both_results(stage, tmp_path, body):
    script = write_script(tmp_path, textwrap.dedent(LOOP) + textwrap.dedent(body))
    assert stage.run(script, min_workers=3, max_failures=0).state == "succeeded"
    assert len(stage.log("loss")) == 1
    code, output = run_alone(tmp_path, script)
    assert code == 0, output
    return stage.output(), torch.load(tmp_path / "alone/outputs/result.pt")


@pytest.mark.parametrize("feature", FEATURES)
def test_feature(stage, tmp_path, feature):
    torch.testing.assert_close(*both_results(stage, tmp_path, FEATURES[feature]), rtol=0, atol=1e-9)


def test_autocast_with_a_grad_scaler_that_overflows(stage, tmp_path):
    body = """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=3)
        prepare(scaler=scaler); model.float()
        losses = []
        def each(step):
            for x, y in step:
                with torch.autocast("cpu", torch.float16):
                    step.backward(loss_of(x.float(), y.float()), scaler=scaler)
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            losses.append(step.loss)
        run(each, total=12); save(scale=scaler.get_scale(), losses=losses)
    """
    elastic, alone = both_results(stage, tmp_path, body)
    torch.testing.assert_close(elastic, alone, rtol=1e-3, atol=1e-4)
    assert elastic["scale"] < 2.0**19
    assert elastic["losses"][-1] < 10


def test_one_reduction_a_step_which_overlaps_with_backward(stage, tmp_path):
    body = """
        from elastic_agent.comm.process_group import Group
        prepare(nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 1)))
        happened, allreduce = [], Group.allreduce
        Group.allreduce = lambda *args: happened.append(args[1][0].numel()) or allreduce(*args)
        model[0].weight.register_hook(lambda gradient: happened.append("backward ends"))
        for step in steps(micro_batch=2, total=2):
            happened.clear()
            train(step)
        save(happened=happened, weights=sum(p.numel() for p in model.parameters()))
    """
    stage.run(write_script(tmp_path, body), nodes="ab")
    happened, weights = map(stage.output().get, ("happened", "weights"))
    assert happened[:2] == ["backward ends"] * 2
    assert happened.index("backward ends", 2) > 2
    assert weights <= sum(size for size in happened if size != "backward ends") < weights + 100


def test_files_written_before_a_checkpoint_outlive_their_node(stage, tmp_path):
    body = """
        prepare()
        def write():
            if job.rank == 0:
                (job.output_dir / "a folder").mkdir()
                torch.save("kept", job.output_dir / "a folder" / "é $x.pt")
        job.at_end(write)
        for step in steps(): train(step)
        if not os.path.exists(died := __file__ + ".died"):
            open(died, "w").close()
            os.kill(os.getpid(), 9)
    """
    assert stage.run(write_script(tmp_path, body), nodes="a").state == "succeeded"
    assert stage.output("a folder/é $x.pt") == "kept"


def test_a_loss_while_evaluation_has_other_weights_swapped_in(stage, tmp_path):
    body = """
        prepare(nn.Sequential(nn.Linear(4, 400), nn.Linear(400, 400), nn.Linear(400, 1)))
        def evaluate():
            own = model[1].weight.data.clone()
            model[1].weight.data.mul_(0.5)
            if job.rank == 2 and not os.path.exists(died := __file__ + ".died"):
                open(died, "w").close()
                os.kill(os.getpid(), 9)
            dist.barrier()
            model[1].weight.data.copy_(own)
        job.every(1, evaluate); run(train, total=2); save()
    """
    torch.testing.assert_close(*both_results(stage, tmp_path, body), rtol=0, atol=1e-9)
