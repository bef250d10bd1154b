"""Runs the real driver, agents and worker processes without Ray, so that a fault test takes only seconds."""

import asyncio
import itertools
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import torch

from autoscaler.notices import Notice
from elastic_agent.agent.loop import Host
from elastic_agent.driver.journal import Journal, JournalRecord
from elastic_agent.driver.loop import DriverLoop
from elastic_agent.jobstore import download, runs
from elastic_agent.protocol.spec import JobSpec
from elastic_agent.protocol.status import DriverStatus
from elastic_agent.storage import job_storage
from elastic_agent.verify.nodes import LocalNodes
from tests.rig.processes import ForkedScript
from tests.rig.story import JOBS, Director, arguments, assert_matches_plain_pytorch, wait_for


class Stage(LocalNodes):
    """Runs a job on nodes named by letters. Call `train` or `run` with cues, and then assert on the result.

    `result` is the job's final status, and `trace` has the steps that its workers took.
    """

    def __init__(self, folder, storage=None):
        super().__init__(folder)
        self.location = storage or str(folder / "storage")
        self.name = "job"
        self.node_env = {}
        self.preload = ()
        self.notify = None

    @property
    def storage(self):
        return job_storage(self.location, self.name)

    @property
    def scripts(self):
        """Each node's running worker process. A node's spare process is younger, and is left out."""
        alive = {
            node: [each for each in started if each.exit_code() is None] for node, started in self.processes.items()
        }
        return {node: (alive[node] or started[-1:])[0] for node, started in self.processes.items() if started}

    def train(self, recipe, *cues, **options):
        """Runs the standard job, tests/jobs/train.py, with this recipe."""
        self.recipe = recipe
        return self.run(JOBS / "train.py", *cues, args=arguments(recipe), **options)

    def run(self, script, *cues, nodes="abc", args=(), **spec):
        """Runs a script until the job ends, and fails if a cue did not fire. `spec` holds fields of JobSpec."""
        spec = JobSpec(name=self.name, script=str(script), args=args, **spec)
        self._begin(runs.claim_run(self.storage, spec, self.location), nodes)
        self._director = Director(self, cues, self.folder)
        self.trace = self._director.trace
        try:
            self.result = asyncio.run(self._drive())
        finally:
            self._director.close()
            print(*(f"{entry.time % 1000:.2f} {entry.worker or ''} {entry.text}" for entry in self.log()), sep="\n")
        print(self.result.state, self.result.reason)
        self._director.check()
        return self.result

    def log(self, *topics):
        return [entry for entry in self._driver.job_log.after(0) if not topics or entry.topic in topics]

    def rows(self):
        return [{"step": row.step, **row.values} for row in self._driver.job_log.rows_after(0)[0]]

    def said(self, *topics):
        """Returns the text of the job's log, or of its entries on these topics."""
        return "\n".join(entry.text for entry in self.log(*topics))

    def download(self, folder, checkpoint=False):
        folder.mkdir()
        download.fetch(self.storage, folder, checkpoint, warn=print)
        return folder

    def output(self, name="result.pt"):
        with tempfile.TemporaryDirectory() as folder:
            return torch.load(self.download(Path(folder, "download")) / name)

    def assert_matches_plain_pytorch(self, steps=None):
        assert self.result.state == "succeeded"
        assert self.result.step == (steps or self.recipe.steps)
        assert_matches_plain_pytorch(self.output(), self.trace, self.recipe, steps)

    # The methods below are for cues, which call them from threads of their own.

    def status(self):
        return self._call(self._driver.status)

    def is_committing(self):
        return self._call(lambda: bool(self._driver._state.checkpoints.committing))

    def meanwhile(self, action):
        """Runs `action(stage)` in a thread, for a cue that must let the job go on first."""
        threading.Thread(target=action, args=(self,), daemon=True).start()

    def cancel(self):
        self._call(self._driver.cancel)

    def add(self, *nodes):
        """Adds the nodes all at once, or the driver could see the first alone and start without the rest."""
        self._call(lambda: self._nodes.update(nodes))

    def kill(self, *nodes):
        self._call(lambda: self._kill(nodes))

    def kill_driver(self, for_good=False):
        """Kills the driver. If `for_good`, the run ends when its agents do, with the driver's last status as result."""
        self._call(self._driving.cancel)
        self._driver_is_dead = for_good
        if for_good:
            self._call(self._restart.set)

    def cut_off_driver(self):
        """Has the agents give the driver up, and brings it back once they have all ended."""

        def come_back(stage):
            wait_for(lambda: all(task.done() for task in self._agents.values()), "the agents to end")
            self._driver_is_dead = False
            self.restart_driver()

        self._call(self._driving.cancel)
        self._driver_is_dead = True
        self.meanwhile(come_back)

    def restart_driver(self):
        dead = self._driver
        self._call(self._restart.set)
        wait_for(lambda: self._driver is not dead, "the driver to restart")

    def scale(self, *workers):
        self._call(lambda: self._driver.scale(*workers))

    def warn(self, *nodes, seconds):
        """Gives the nodes a preemption notice, and kills them at its deadline."""
        for node in nodes:
            self.notices[node] = Notice(deadline=time.time() + seconds, source="the test")
        self._call(lambda: self._loop.call_later(seconds, self._kill, nodes))

    def kill_all(self):
        self.kill(*self._nodes)

    def freeze(self, node):
        """Makes a node silent: its worker is stopped and cannot be killed, so it outlives being dropped."""
        script = self.scripts[node]
        self._call(lambda: self._nodes.discard(node))
        script.kill = lambda: None
        script.signal(signal.SIGSTOP)

    def wake(self, node):
        del self.scripts[node].kill
        self.scripts[node].signal(signal.SIGCONT)

    def _call(self, function):
        async def call():
            return function()

        assert threading.current_thread() is not threading.main_thread()
        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    async def _drive(self):
        self._loop = asyncio.get_running_loop()
        self._driver_is_dead, self._restart = False, asyncio.Event()
        try:
            return await asyncio.wait_for(self._keep_driving(), float(os.environ.get("STORY_SECONDS", 120)))
        finally:
            for script in itertools.chain(*self.processes.values()):
                script.signal(signal.SIGKILL)

    async def _keep_driving(self):
        """Runs the driver, and restarts it from its journal after a kill, as Ray would."""
        folder, memory, earlier = (
            self.folder / f"journal-{self._run.id}",
            JournalRecord.first(self._run, "127.0.0.1"),
            None,
        )
        for life in itertools.count():
            identity = DriverStatus(pid=life, node="head")
            self._driver = DriverLoop(memory, Journal(folder), self, identity, earlier, self.notify)
            self._driving = asyncio.create_task(self._driver.run())
            await asyncio.wait([self._driving])
            if not self._driving.cancelled():
                return self._driving.result()
            await self._restart.wait()
            self._restart.clear()
            if self._driver_is_dead:
                await asyncio.wait(self._agents.values())
                return self._driver.status()
            memory, earlier = Journal(folder).read()

    def _launch(self, command, env, folder):
        return ForkedScript(command, env, folder, self.preload)

    def _environment(self, node):
        return self._director.env | {"STORY_NODE": node} | self.node_env.get(node, {})

    def _host(self, node, launcher, folder):
        watch, driver_exists = lambda: self.notices[node], lambda: not self._driver_is_dead
        return Host(node, "127.0.0.1", self.gpu, torch.__version__, launcher, None, watch, folder, driver_exists)
