"""--notify, with the real driver and a webhook on loopback."""

import asyncio
import time

import pytest

from elastic_agent.driver import notifier
from elastic_agent.protocol.errors import StorageError
from elastic_agent.telemetry.job_log import JobLog
from tests.jobs.recipe import Recipe
from tests.recovery.test_budget import bill
from tests.rig.story import Cue, wait_for
from tests.rig.webhook import SECRET


@pytest.fixture(autouse=True)
def notifying(stage, webhook):
    stage.notify = webhook.url
    yield
    files = [path for path in stage.folder.rglob("*") if path.is_file()]
    assert {"db", "status.json"} <= {path.name for path in files}
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


def restart_driver(stage):
    stage.kill_driver()
    stage.restart_driver()


def test_each_long_wait_and_the_end_are_posted_once_through_restarts_of_the_driver(stage, webhook, monkeypatch):
    def lose_the_node(stage, visit):
        wait_for(lambda: not stage._driver._record.posts.waited, "the first wait to be over")
        stage.kill_all()

    def answer():
        states.append(stage.status().state)
        restart_driver(stage)  # The driver dies before it hears the answer.
        if states[-1] == "waiting":
            waited = stage._driver._record.posts.waited
            wait_for(lambda: stage._driver._record.posts.waited > waited, "the next driver to see the wait")
            stage.add("ab"[len(states) - 1])
        return 200

    monkeypatch.setattr(notifier, "LONG_WAIT", 0.6)
    states, webhook.answer = [], answer
    stage.train(Recipe(), Cue(lose_the_node, step=3), nodes="")
    stage.assert_matches_plain_pytorch()
    assert states == ["waiting", "waiting", "stopping"]  # No client ends the driver before its last post.
    first, second, last = webhook.texts
    assert first.startswith("Job job has waited 0.01 minutes for nodes.\nWaiting for a node with 1 free CPU")
    assert "for nodes" in second
    assert last == f"Job job succeeded at step {stage.recipe.steps}."


def test_a_failure_is_posted_with_its_error_as_text(stage, webhook, tmp_path):
    (script := tmp_path / "job.py").write_text("raise ValueError('<!channel> & ' + __import__('os').environ['TOKEN'])")
    stage.node_env["a"] = {"TOKEN": "hunter2"}
    assert stage.run(script, nodes="a", max_failures=0).state == "failed"
    (text,) = webhook.texts
    assert text.startswith("Job job failed.\n") and text.endswith("ValueError: &lt;!channel&gt; &amp; $TOKEN")


def test_a_budget_that_is_used_up_is_posted(stage, webhook):
    def raise_the_price(stage, visit):
        bill(stage, (time.time(), 1800.0))
        return "await an order to save"

    bill(stage)
    stage.train(Recipe(), Cue(raise_the_price, at="after", step=4), nodes="a", budget=50)
    (text,) = webhook.texts
    assert text.startswith("Job job was stopped for its budget at step 5. It has cost $")
    assert "budget of $50.00 is used up" in text


def test_a_dead_endpoint_costs_only_a_warning(stage, webhook):
    webhook.close()
    stage.train(Recipe(), nodes="a")
    stage.assert_matches_plain_pytorch()
    assert "A post to the --notify URL failed: the head cannot reach it" in stage.said("warning")
    assert SECRET not in stage.said()
    assert any("A post to the --notify URL failed" in log.read_text() for log in stage.folder.rglob("logs/*.jsonl"))


@pytest.mark.parametrize("hangs", [False, True])
def test_storage_that_does_not_take_the_last_warning_leaves_the_result_as_it_is(
    stage, webhook, monkeypatch, tmp_path, hangs
):
    async def store_log(self):
        tried.append(True)
        await asyncio.sleep(3600 * hangs)
        raise StorageError("cannot write")

    def answer():
        monkeypatch.setattr(JobLog, "store_log", store_log)
        return 404

    monkeypatch.setattr(notifier, "_STORE_WITHIN", 0.1)
    tried, webhook.answer = [], answer
    (script := tmp_path / "job.py").write_text("raise ValueError('its own')")
    assert "its own" in stage.run(script, nodes="a", max_failures=0).reason
    assert tried == [True]
