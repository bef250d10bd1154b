"""Whatever goes wrong with EC2, the set-up or the head, no instance is left billing for nothing."""

import re

import pytest

from autoscaler.refusals import MOST_FAILED_BOOTS
from tests.jobs.recipe import Recipe
from tests.rig.story import arguments

SUBMIT = "elastic-train", "submit", "job.py"


@pytest.mark.timeout(1200)
def test_refusals_failing_set_ups_a_stuck_autoscaler_and_a_dead_head(cloud):
    ec2, mended = cloud.ec2, cloud.shared / "mended"
    set_up = f'test -e {mended} || {{ echo "No driver for $(hostname)" >&2; false; }}'
    cloud.start_cluster(["g5.xlarge"], nodes=8, worker_set_up=[set_up])
    (head,) = ec2.instances()

    ec2.quota = 0
    code, screen = cloud.run(*SUBMIT, check=False)
    assert code == 1
    assert "(MaxSpotInstanceCountExceeded): Max spot instance count exceeded. Ask for more vCPUs" in screen
    assert len(ec2.launches) <= 4

    ec2.quota = 100
    code, screen = cloud.run(*SUBMIT, "--workers", "8", check=False)
    assert code == 1
    assert 1 < sum(launch.granted for launch in ec2.launches) <= MOST_FAILED_BOOTS
    # The lines are that node's own, though several set up at once.
    failed, log = re.findall(r"\((i-\w+)\) failed in its set-up. Its log ends:(.*?)Correct the", screen, re.DOTALL)[-1]
    assert set(re.findall(r"No driver for (\S+)", log)) == {ec2.name_of(failed)}
    assert not ec2.instances("worker")

    mended.touch()
    (monitor,) = (each for each in ec2.hosts[head.id].processes() if "v2/monitor.py" in "".join(each.cmdline()[:3]))
    monitor.suspend()
    cloud.start(*SUBMIT, "--workers", "1", "--", *arguments(Recipe(epochs=50)))
    cloud.until(cloud.trace.rows, "the job trains under a new autoscaler", 240)
    cloud.until(lambda: len(cloud.trace.rows()) > 20, "a healthy autoscaler has been left alone")
    assert cloud.screen.count("autoscaler had stopped working, and has been restarted") == 1
    assert "Booting" in cloud.screen  # The new one's reports are heard.

    cloud.abandon()
    ec2.terminate(head.id)
    cloud.until(lambda: not ec2.instances(), "no instance is left")
