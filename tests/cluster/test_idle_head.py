"""What the watcher of --autostop and --down learns from a real head."""

import os
import subprocess
import sys

from ray.job_submission import JobSubmissionClient

from autoscaler.local import node_environment
from tests.rig.story import JOBS, wait_for

# The watcher runs in a process of its own, since it forks and Ray reads its token only once.
ASK = """
import sys
from elastic_agent.aws import autostop
for _ in sys.stdin:
    seen = autostop._ask_ray()
    print(seen and (seen.busy, seen.jobs[0], len(seen.jobs[1])), flush=True)
"""
PROGRAM = "import ray, sys; ray.init(); print('Connected.', flush=True); sys.stdin.read()"


def test_a_plain_ray_job_and_a_connected_program_count_as_jobs(ray_stage, tmp_path):
    head = ray_stage.cluster
    env = node_environment(os.environ, head.token) | {"RAY_ADDRESS": f"127.0.0.1:{head.port}"}

    def python(code):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-c", code], env=env, text=True, **pipes)

    def seen():
        print(file=watcher.stdin, flush=True)
        return watcher.stdout.readline().strip()

    with python(ASK) as watcher:
        assert seen() == "(False, 0, 0)"
        jobs = JobSubmissionClient(head.url, headers={"Authorization": f"Bearer {head.token}"})
        jobs.submit_job(entrypoint=f"until [ -e {tmp_path}/done ]; do sleep 0.1; done")
        wait_for(lambda: seen() == "(True, 0, 1)", "the job to count")
        (tmp_path / "done").touch()
        wait_for(lambda: seen() == "(False, 0, 1)", "the job's end")

        with python(PROGRAM) as program:
            assert "Connected.\n" in program.stdout and seen() == "(True, 1, 1)"
        wait_for(lambda: seen() == "(False, 1, 1)", "the program's end")

    code, screen = ray_stage.cli(*ray_stage.submit_args(JOBS / "train.py", "--down"))
    assert code == 1 and "--down ends only a cluster that `ray up` started on AWS" in screen
