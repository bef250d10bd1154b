"""Bugs in the script, and misuse of the API."""

import pytest

from tests.jobs.recipe import Recipe
from tests.rig.scripts import run_alone, write_script
from tests.rig.story import answer

ALWAYS = float("inf")


@pytest.mark.parametrize("point", ["before", "forward", "after", "evaluating", "after the loop"])
def test_a_rank_that_always_raises_ends_the_job_with_its_own_traceback(stage, point):
    step = None if point == "after the loop" else 3
    bug = answer("raise", at=point, step=step, rank=1, times=ALWAYS)
    result = stage.train(Recipe(epochs=1, evaluate_every=4), bug, nodes="ab", max_failures=1)
    assert (result.state, bug.fired) == ("failed", 2)
    assert result.reason.endswith(f"ValueError: a bug on rank 1 at step {step}")
    assert "PeerLost" not in result.reason


def test_an_exception_on_every_rank_counts_once_and_a_retry_can_succeed(stage):
    stage.train(Recipe(), answer("raise", at="before optimizer", step=3, times=3), max_failures=2)
    stage.assert_matches_plain_pytorch()
    assert 1 <= stage.result.failures <= 2


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("print('usage: job.py'); sys.exit(2)", "exited with code 2, and --max-failures is 1.\nusage: job.py"),
        ("prepare()\nfor step in steps():\n    os._exit(0)", "exited while its peers had steps to take"),
    ],
)
def test_other_ways_to_fail(stage, tmp_path, body, ending):
    result = stage.run(write_script(tmp_path, body), max_failures=1)
    assert (result.state, result.failures) == ("failed", 2)
    assert ending in result.reason


@pytest.mark.parametrize(("point", "steps"), [("before", 4), ("after", 5)])
def test_break_on_every_rank_ends_the_job_with_a_final_checkpoint(stage, point, steps):
    stage.train(Recipe(), answer("break", at=point, step=4, times=ALWAYS))
    stage.assert_matches_plain_pytorch(steps)
    assert stage.result.checkpoint_step == steps


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("after", ["pass", "dist.barrier()"])
def test_break_on_one_rank_is_an_error_that_names_stop(stage, tmp_path, first, after):
    lines = ["if job.rank == 1 and step.index == 2: break", "train(step)"][:: 1 if first else -1]
    script = write_script(tmp_path, f"prepare()\nfor step in steps():\n    {lines[0]}\n    {lines[1]}\n{after}")
    result = stage.run(script, nodes="ab")
    assert (result.state, result.checkpoint_step) == ("failed", None)
    assert "job.stop()" in result.reason


def test_state_that_differs_between_ranks_is_never_committed(stage, tmp_path):
    body = """
        extra = nn.Module()
        prepare(extra=extra)
        for step in steps():
            train(step)
            extra.register_buffer("mine", torch.zeros(job.rank + 1))
    """
    result = stage.run(write_script(tmp_path, body))
    assert (result.state, result.checkpoint_step) == ("failed", None)
    assert "different tensors on different workers" in result.reason


INNER = "prepare()\nfor step in steps():\n    for x, y in step:\n        "


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("job.rank", "job.rank is not available before"),
        ("prepare(); steps(); job.world_size", "job.world_size is not available before"),
        (INNER + "break\n    optimizer.step()", "job.stop()"),
        (INNER + "break", "job.stop()"),
        (INNER + "break\n    break", "job.stop()"),
        (INNER + "step.backward(loss_of(x, y)); optimizer.step()", "the optimizer steps after it"),
        (INNER + "optimizer.zero_grad(); step.backward(loss_of(x, y))", "Do not call zero_grad()"),
        (INNER + "loss_of(x, y).backward()", "not loss.backward()"),
        (INNER + "step.backward(loss_of(x, y)); step.backward(loss_of(x, y))", "called twice for one micro-batch"),
        (INNER + "step.backward(model(x))", "one element"),
        (INNER + "step.loss", "only after the inner loop"),
        (INNER + "job.log(note='text')", "'note' is not one"),
        ("prepare()\nfor step in steps(): pass", "Every step needs an inner loop"),
        ("prepare()\nfor step in steps(): steps()", "loop is not over yet"),
        (INNER + "job.evaluate(data, dict, micro_batch=2)", "use step.average()"),
        ("prepare(); job.at_end(print)\nfor step in steps(): break", "skips the functions given to job.at_end()"),
        ("prepare(); steps(); job.track(late=model)", "before job.steps()"),
        ("prepare(); list(steps(total=0)); job.stop(); steps()", "job.stop() was called between two loops"),
        ("prepare(); steps(epochs=1)", "either total= or epochs="),
        ("prepare(); steps(micro_batch=0)", "micro_batch must be a whole number of at least 1"),
        ("prepare(); data = []; steps()", "is empty"),
        ("list(torch.utils.data.DistributedSampler(data))", "Pass its loader to job.steps()"),
        ("job.track(count=3)", "cannot save 'count'"),
        ("job.replicate(nn.Linear(4, 1)); steps()", "is not tracked"),
        ("prepare(); optimizer.add_param_group({'params': nn.Linear(1, 1).weight}); steps()", "no replicated module"),
        ("prepare(nn.SyncBatchNorm(4))", "SyncBatchNorm"),
        ("prepare(); optimizer.param_groups[0]['hook'] = print; steps()", "optimizer.param_groups.0.hook is a"),
        (
            "prepare()\nfor step in steps(): assert not step.index; train(step); optimizer.state[model.bias][1] = os",
            "optimizer.state.1.1 is a module, which cannot be saved",
        ),
        ("prepare(); model.register_buffer('late', torch.ones(1, device='meta')); next(steps())", "is a meta tensor"),
        ("prepare(); own = optimizer.param_groups[0]; own['me'] = own; steps()", "contains itself"),
        ("prepare()\nfor step in steps(): dist.new_group([0])", "new_group() cannot survive a resize"),
        ("dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1); prepare(); steps()", "Remove"),
    ],
)
def test_misuse_is_loud(tmp_path, body, message):
    code, output = run_alone(tmp_path, write_script(tmp_path, body))
    assert code == 1
    assert message in output.splitlines()[-1]


def test_misuse_is_not_retried(stage, tmp_path):
    result = stage.run(write_script(tmp_path, INNER + "break"))
    assert (result.state, result.failures) == ("failed", 0)
    assert "job.stop()" in result.reason


def test_a_function_that_is_given_after_the_last_loop_is_refused(stage, tmp_path):
    result = stage.run(write_script(tmp_path, "prepare(); list(steps(total=0)); job.at_end(print)"), nodes="a")
    assert result.state == "failed" and "so it never ran" in result.reason


def test_unsavable_state_is_named_before_it_is_sent_to_a_peer(stage, tmp_path):
    body = "prepare(); model.register_buffer('late', torch.ones(1, device='meta')); next(steps())"
    result = stage.run(write_script(tmp_path, body), nodes="ab", min_workers=2, max_failures=0)
    assert (result.state, result.failures) == ("failed", 0)
    assert "model.late is a meta tensor" in result.reason


def test_running_out_of_memory_is_reported_with_a_remedy_that_works(stage, tmp_path):
    body = """
        prepare()
        for step in steps(micro_batch=int(sys.argv[1])):
            for x, y in step:
                torch.empty(2**60 if len(x) > 2 else 1, dtype=torch.uint8)
                step.backward(loss_of(x, y))
    """
    result = stage.run(script := write_script(tmp_path, body), nodes="a", args=["4"], max_failures=0)
    assert "ran out of host memory, and --max-failures is 0. Lower micro_batch" in result.reason
    assert stage.run(script, nodes="a", args=["2"]).state == "succeeded"
