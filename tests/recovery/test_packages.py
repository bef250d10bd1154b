"""A job's packages, with real uv, driver, agents and workers."""

import asyncio
import functools
import http.server
import os
import shutil
import sysconfig
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from elastic_agent.agent import node_environment
from elastic_agent.agent.node_folder import exclusively
from elastic_agent.agent.worker_process import WorkerProcess
from elastic_agent.control.preparing import installs
from elastic_agent.driver.journal import JournalRecord
from elastic_agent.driver.requirements import Requirements
from elastic_agent.jobstore import deletion, stored_code
from elastic_agent.protocol import messages as m
from elastic_agent.protocol.spec import JobSpec, Submission
from tests.jobs.recipe import Recipe
from tests.rig.processes import ForkedScript
from tests.rig.story import JOBS, Cue, arguments, kill, wait_for
from tests.rig.wheels import offline_uv, wheel


class SignalledWorker(WorkerProcess):
    def signal(self, number):
        self.kill()


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    offline_uv(monkeypatch, tmp_path)
    wheel(tmp_path / "wheels", "tiny", "1.0", "torch")
    return tmp_path / "wheels"


def run(stage, wheels, lines, script, *cues, **options):
    (stage.folder / "requirements.txt").write_text(f"--no-index\n--find-links {wheels.as_uri()}\n{lines}")
    submission = Submission(spec=JobSpec(name="job", script=""), finds_requirements=True, on_cluster_of_init=True)
    packages, first = Requirements(submission, stage.folder).packages(stage.storage), JournalRecord.first

    def with_packages(*arguments):
        (record := first(*arguments)).driver_state.state.packages = packages
        return record

    (file := stage.folder / "job.py").write_text(script)
    with mock.patch.object(JournalRecord, "first", with_packages):
        return stage.run(file, *cues, **options)


def test_every_node_and_every_run_gets_the_first_versions(stage, wheels, monkeypatch):
    def add_a_node_that_fails_at_first(stage, visit):
        wheel(wheels, "tiny", "2.0")
        hidden = shutil.move(next(wheels.glob("tiny-1.0*")), stage.folder)
        stage.add("b")
        wait_for(lambda: "cannot install the packages of requirements.txt" in stage.said("warning"), "the failure")
        shutil.move(hidden, wheels)
        wait_for(lambda: joining(stage), "node b to join")
        return "await the next group"

    def joining(stage):
        return any(worker.node == "b" and worker.rank for worker in stage.status().workers)

    def launch(command, env, folder):  # A forked process could not start in another Python.
        if "ELASTIC_TRAIN_PYTHON" in env:
            return SignalledWorker(command, env, folder)
        return ForkedScript(command, env, folder)

    monkeypatch.setattr(installs, "PAUSE_AFTER_FAILURE", 1.0)
    monkeypatch.setattr(stage, "_launch", launch)
    # A worker imports tenacity before its script, so a spare from before the install would have the node's.
    source = {"tenacity/__init__.py": f"__path__ = [{os.path.join(sysconfig.get_path('purelib'), 'tenacity')!r}]\n"}
    source["tenacity/__init__.py"] += "exec(open(__path__[0] + '/__init__.py').read())\nREPLACED = True\n"
    wheel(wheels, "tenacity", "8.9", files=source)
    check = "import tenacity, tiny; assert tenacity.REPLACED; print('tiny', tiny.VERSION)\n"
    train = "import runpy; runpy.run_module('train', run_name='__main__')"
    stage.recipe = Recipe()
    stage.node_env = {node: {"PYTHONPATH": f"{JOBS}:{JOBS.parents[1]}"} for node in "ab"}
    cues = Cue(add_a_node_that_fails_at_first, at="after", step=1), kill(step=6, node="a")
    run(stage, wheels, "tiny\ntenacity<9", check + train, *cues, nodes="a", args=arguments(stage.recipe))
    stage.assert_matches_plain_pytorch()
    assert stage.said("output").count("tiny 1.0") == 2 and stage.result.failures == 0
    assert "tiny==1.0" in stage.said("warning")

    monkeypatch.delattr(stage, "_launch")
    program = f"import subprocess; subprocess.run(['python', '-c', {check!r}])"
    assert run(stage, wheels, "tiny\ntenacity<9", program, nodes="c").state == "succeeded"
    assert "tiny 1.0" in stage.said("output")
    # A job that has had packages does not go on without them.
    assert "absent" in run(stage, wheels, "absent", "", nodes="c").reason
    deletion.delete_job(stage.storage, "job")
    assert not stage.storage.keys("code")


def test_a_job_runs_without_what_cannot_be_resolved_and_says_so_if_it_fails(stage, wheels):
    assert run(stage, wheels, "absent", "", nodes="a").state == "succeeded"
    assert "absent was not found" in stage.said("warning")
    reason = run(stage, wheels, "absent", "import absent", nodes="a", max_failures=0).reason
    assert "No module named 'absent'" in reason and "absent was not found" in reason


def test_the_driver_dies_during_an_install_and_then_the_resolving_node(stage, wheels):
    def restart_the_driver():
        stage.kill_driver()
        stage.restart_driver()

    def replace_the_node():
        stage.kill("a")
        stage.add("b")

    faults = [restart_the_driver, replace_the_node, restart_the_driver]

    class Index(http.server.SimpleHTTPRequestHandler):
        def send_head(self):  # uv waits for the answer, so each fault comes in mid-install.
            if faults:
                faults.pop(0)()
            return super().send_head()

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Index, directory=wheels)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        result = run(stage, wheels, f"-f http://127.0.0.1:{server.server_port}\ntiny", "", nodes="a")
        server.shutdown()
    assert (result.state, faults) == ("succeeded", [])
    assert "tiny==1.0" in stored_code.read_lock(stage.storage).pins


def test_an_agent_gives_up_on_a_frozen_one_that_holds_the_nodes_lock(tmp_path, monkeypatch):
    async def wait_behind_it():
        async with exclusively(tmp_path / "packages/lock"), asyncio.timeout(20):
            order = m.Install(lines=("tiny",), lock=None, settled=False)
            return await node_environment.provide(order, SimpleNamespace(folder=tmp_path), {}, print)

    (tmp_path / "packages").mkdir()
    monkeypatch.setattr(node_environment, "MOST_SECONDS", 0.2)
    assert "Another worker" in asyncio.run(wait_behind_it())[0].reason
