"""Two jobs under Ray's real autoscaler, with the embedded cluster's provider as the cloud."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

from autoscaler import subreaper
from autoscaler.local import Autoscaling, LocalCluster, node_environment
from autoscaler.local_provider import LocalCloud
from tests.rig.ray_stage import RayStage
from tests.rig.scripts import write_script
from tests.rig.story import wait_for

ENDLESS = "prepare()\nfor step in steps(total=10**6):\n    train(step); time.sleep(0.1)\n"


def test_jobs_wait_for_capacity_share_it_and_give_it_back(tmp_path):
    script = write_script(tmp_path, ENDLESS)
    with contextlib.closing(LocalCluster(autoscaling=Autoscaling(cpus=2, gpus=[], max_nodes=1))) as cluster:
        cloud = LocalCloud(cluster.folder)
        cloud.set_capacity(0)
        cluster.head.wait_until_up()
        first, second = (RayStage(cluster, tmp_path, str(tmp_path / "storage")) for _ in range(2))

        code, screen = first.cli(*first.submit_args(script, "--cpus-per-worker", "3"))
        assert (code, "No node type fits" in screen) == (1, True)

        assert first.cli(*first.submit_args(script, "--detach"))[0] == 0
        wait_for(lambda: "There is no capacity for local" in (first.status().reason or ""), "the refusal to be shown")
        cloud.set_capacity(1)
        wait_for(lambda: first.status().world_size == 2, "the first job to take the whole node")

        assert second.cli(*second.submit_args(script, "--detach"))[0] == 0
        wait_for(lambda: first.status().world_size == second.status().world_size == 1, "the jobs to share it")

        assert first.cli("scale", first.name, "1")[0] == 0
        wait_for(lambda: first.status().max_workers == 1, "the new limit")

        # SIGTERM to `ray start` makes Ray drain the node, which is a notice to both jobs.
        (node,) = cloud.nodes()
        cloud.set_capacity(0)
        subreaper.command_process(node.process.pid).terminate()
        for job in (first, second):
            status = wait_for(lambda job=job: not (now := job.status()).workers and now, "the job to leave the node")
            assert status.checkpoint_step == status.step > 0

        assert "from request_resources()" in ray_status(cluster)

        # Neither a driver that cannot be restarted nor a cancelled job leaves a demand behind.
        os.kill(second.status().driver.pid, signal.SIGSTOP)
        shutil.rmtree(max(cluster.folder.glob("head/session_2*/driver-*"), key=lambda path: path.stat().st_mtime))
        os.kill(second.status().driver.pid, signal.SIGKILL)
        assert first.cli("cancel", first.name)[0] == 0
        wait_for(lambda: "from request_resources()" not in ray_status(cluster), "the demand to be released")
        wait_for(lambda: second.status().state == "failed", "the job without a driver to fail")


def ray_status(cluster):
    env = node_environment(os.environ, cluster.token)
    command = [sys.executable, "-m", "ray.scripts.scripts", "status", f"--address=127.0.0.1:{cluster.port}"]
    shown = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    print(shown)
    return shown
