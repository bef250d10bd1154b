"""ELASTIC_TRAIN_DEBUG=1 adds lines from the driver, the agents and the workers to the job's log."""

import logging

import pytest

from elastic_agent import debug
from elastic_agent.client import options
from elastic_agent.filesync.revision import Fingerprints
from tests.rig.scripts import write_script

SCRIPT = """
    import logging
    logging.basicConfig(level=logging.DEBUG)
    prepare()
    for step in steps():
        train(step)
    logging.getLogger("elastic_agent.training").debug("The token is %s", os.environ["API_TOKEN"])
"""


@pytest.fixture(autouse=True)
def logger_as_it_was():
    yield
    debug.configure({})
    logging.getLogger("elastic_agent").setLevel(logging.NOTSET)


def test_each_process_logs_its_generation_and_rank_and_no_secret(stage, tmp_path):
    stage.node_env = {node: {debug.VARIABLE: "1", "API_TOKEN": "hunter2hunter2"} for node in "ab"}
    assert stage.run(write_script(tmp_path, SCRIPT), nodes="ab", min_workers=2).state == "succeeded"
    said = stage.said()
    assert "[debug driver generation=1 rank=-] driver.loop: to agents (1,) Generation(number=1, rank=0" in said
    assert "[debug agent generation=1 rank=1] agent.loop: report Entered(generation=1, step=0" in said
    assert said.count("[debug worker generation=1 rank=1] training: The token is $API_TOKEN") == 1
    assert not any(word in said for word in ("hunter2", "Beat", "DEBUG:elastic_agent"))


def test_a_script_with_its_root_logger_at_debug_gets_none_of_our_lines(stage, tmp_path):
    stage.node_env = {"a": {"API_TOKEN": "hunter2hunter2"}}
    assert stage.run(write_script(tmp_path, SCRIPT), nodes="a").state == "succeeded"
    assert not any(word in stage.said() for word in ("[debug", "elastic_agent"))


def test_the_shell_turns_it_on_and_the_job_stays_the_same_job(monkeypatch):
    monkeypatch.setenv(debug.VARIABLE, "1")
    assert options.environment([]) == {debug.VARIABLE: "1"}
    assert options.environment([f"{debug.VARIABLE}=0"]) == {debug.VARIABLE: "0"}
    assert Fingerprints().of_env(options.environment([])) == {}
