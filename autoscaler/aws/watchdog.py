"""Restarts Ray's monitor when its autoscaler has died or stands still. Nothing else would end an idle node."""

from __future__ import annotations

import contextlib
import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from autoscaler import ray_private
from autoscaler.aws import launches

# A round takes about 2 s, and a call to EC2 that gets no answer is given up after a minute.
STUCK_AFTER = 90.0
STUCK_VARIABLE = "ELASTIC_TRAIN_AUTOSCALER_TIMEOUT"
# Once Ray's control store has been away for this long, the workers end themselves.
_GONE_AFTER = 900.0


def start(gcs_address: str, ray_logs: Path) -> None:
    """Call this in the monitor. `ray stop` ends the watchdog too, since its arguments hold the monitor's command."""
    with (launches.folder(ray_logs) / "watchdog.log").open("ab") as log:
        arguments = gcs_address, str(ray_logs), str(os.getpid()), sys.executable, *sys.orig_argv[1:]
        subprocess.Popen([sys.executable, "-m", __name__, *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def watch(gcs_address: str, ray_logs: Path, monitor: psutil.Process, command: list[str], timeout: float) -> None:
    """Ends with an error when Ray's control store has gone."""
    rounds = None
    while True:
        time.sleep(timeout / 3)
        moved_at = time.monotonic()
        while (latest := _rounds(gcs_address, pause=timeout / 10)) == rounds:
            if time.monotonic() - moved_at > timeout:
                print(f"{time.ctime()}: The autoscaler has stood still for {timeout:g} s. Restarting it.", flush=True)
                with contextlib.suppress(psutil.NoSuchProcess):  # psutil checks that the id has not been reused.
                    monitor.kill()
                monitor = psutil.Popen(command, stdin=subprocess.DEVNULL)
                launches.note_restart(ray_logs)
                break
            time.sleep(timeout / 10)
        rounds = latest


def _rounds(gcs_address: str, pause: float) -> int:
    """A stall of the control store may end the monitor, so the watchdog must outlast it."""
    deadline = time.monotonic() + _GONE_AFTER
    while time.monotonic() < deadline:
        with contextlib.suppress(Exception):
            return ray_private.autoscaler_rounds(gcs_address)
        time.sleep(pause)
    return ray_private.autoscaler_rounds(gcs_address)


def main(gcs_address: str, ray_logs: str, pid: str, *command: str) -> None:
    with (launches.folder(Path(ray_logs)) / "watchdog.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return  # This monitor is one that the first watchdog has started.
        timeout = float(os.environ.get(STUCK_VARIABLE, STUCK_AFTER))
        watch(gcs_address, Path(ray_logs), psutil.Process(int(pid)), list(command), timeout)


if __name__ == "__main__":
    main(*sys.argv[1:])
