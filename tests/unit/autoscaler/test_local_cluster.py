"""What a cluster on this machine leaves behind. A shell script stands in for Ray."""

import subprocess
import sys
from pathlib import Path

from tests.rig.story import wait_for

OWNER = """
import sys
from autoscaler.local import LocalCluster
cluster = LocalCluster(python=sys.argv[1])
cluster.head.wait_until_up()
print(cluster.folder, flush=True)
sys.stdin.read()
"""


def test_the_folder_goes_when_its_owner_is_killed(tmp_path):
    (ray := tmp_path / "ray").write_text("#!/bin/sh\necho Ray runtime started\nwhile mkdir -p $PWD; do sleep .01; done")
    ray.chmod(0o755)
    with subprocess.Popen([sys.executable, "-c", OWNER, ray], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        folder = Path(owner.stdout.readline().decode().strip())
        assert (folder / "head").is_dir()
        owner.kill()
    wait_for(lambda: not folder.exists(), "the folder to go")
