"""The client needs nothing that only Linux has."""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.rig.account import FILE


def test_init_submit_and_the_commands_that_read_a_job(after_ray_up):
    FILE.unlink()
    Path("code").mkdir()
    Path("code/job.py").touch()
    shutil.copytree(Path(__file__).parents[2] / "fixtures/format3", "storage")
    done = subprocess.run([sys.executable, "-m", "tests.rig.macos"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (on_purpose,) = [line for line in done.stdout.splitlines() if "Only on Linux" in line]
    assert "/proc/self/mounts" in on_purpose
    assert "Job mine succeeded" in done.stdout
