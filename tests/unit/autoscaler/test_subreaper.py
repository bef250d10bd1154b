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


@pytest.mark.parametrize("victim", [None, "command", "inner subreaper", "outer subreaper"])
def test_a_daemon_does_not_outlive_the_command(victim):
    with subprocess.Popen(
        subreaper.wrapped(["sh", "-c", WITH_A_DAEMON]), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as outer:
        daemon, command = int(outer.stdout.readline()), subreaper.command_process(outer.pid)
        assert command.cmdline()[0] == "sh"
        if victim:
            {"command": command, "inner subreaper": command.parent(), "outer subreaper": psutil.Process(outer.pid)}[
                victim
            ].kill()
        else:
            outer.stdin.close()
        assert outer.wait() == (-signal.SIGKILL if victim else 7)
        wait_for(lambda: is_gone(daemon) and is_gone(command.pid), "both to end", seconds=15)


def test_a_freeze_and_a_thaw_end_nothing():
    with subprocess.Popen(
        subreaper.wrapped(["sh", "-c", "echo; read line; exit 7"]), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as outer:
        outer.stdout.readline()
        tree = [psutil.Process(outer.pid), *psutil.Process(outer.pid).children(recursive=True)]
        for change in (psutil.Process.suspend, psutil.Process.resume):
            time.sleep(0.3)
            for process in tree:
                change(process)
        time.sleep(0.3)
        outer.stdin.close()
        assert outer.wait() == 7


def test_the_tree_dies_with_a_killed_owner():
    command = ["sh", "-c", WITH_A_DAEMON]
    owner = f"import subprocess; from autoscaler.subreaper import wrapped; subprocess.run(wrapped({command!r}))"
    with subprocess.Popen([sys.executable, "-c", owner], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        daemon = int(process.stdout.readline())
        process.kill()
        wait_for(lambda: is_gone(daemon), "the daemon to end", seconds=15)
