import signal
import subprocess
import sys
import time

import psutil
import pytest

from autoscaler import subreaper
from tests.rig.ray_stage import is_gone
from tests.rig.story import wait_for

WITH_A_DAEMON = "(setsid sleep 600 >/dev/null & echo $!); read line; exit 7"


@pytest.mark.parametrize("victim", [None, "command", "inner keeper", "outer keeper"])
def test_a_daemon_does_not_outlive_the_command(victim):
    with subprocess.Popen(
        subreaper.kept(["sh", "-c", WITH_A_DAEMON]), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as kept:
        daemon, command = int(kept.stdout.readline()), subreaper.command_process(kept.pid)
        assert command.cmdline()[0] == "sh"
        if victim:
            {"command": command, "inner keeper": command.parent(), "outer keeper": psutil.Process(kept.pid)}[
                victim
            ].kill()
        else:
            kept.stdin.close()
        assert kept.wait() == (-signal.SIGKILL if victim else 7)
        wait_for(lambda: is_gone(daemon) and is_gone(command.pid), "both to end", seconds=15)


def test_a_freeze_and_a_thaw_end_nothing():
    with subprocess.Popen(
        subreaper.kept(["sh", "-c", "echo; read line; exit 7"]), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as kept:
        kept.stdout.readline()
        tree = [psutil.Process(kept.pid), *psutil.Process(kept.pid).children(recursive=True)]
        for change in (psutil.Process.suspend, psutil.Process.resume):
            time.sleep(0.3)
            for process in tree:
                change(process)
        time.sleep(0.3)
        kept.stdin.close()
        assert kept.wait() == 7


def test_the_tree_dies_with_a_killed_owner():
    command = ["sh", "-c", WITH_A_DAEMON]
    owner = f"import subprocess; from autoscaler.subreaper import kept; subprocess.run(kept({command!r}))"
    with subprocess.Popen([sys.executable, "-c", owner], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        daemon = int(process.stdout.readline())
        process.kill()
        wait_for(lambda: is_gone(daemon), "the daemon to end", seconds=15)
