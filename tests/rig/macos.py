"""`python -m tests.rig.macos`: a user's first day, in a process that lacks what only Linux has.

It runs in a folder that the test has prepared, and prints each use of Linux that it caught, also those that the code
would have survived.
"""

import os
import select
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
import ray.job_submission  # noqa: F401 (other projects choose their own way by the platform, when they are imported)
from botocore.client import BaseClient
from moto import mock_aws

_ONLY_ON_LINUX = {
    os: "sched_getaffinity sched_setaffinity pipe2 memfd_create pidfd_open eventfd copy_file_range fdatasync splice "
    "posix_fadvise posix_fallocate getxattr setxattr listxattr getrandom O_PATH O_DIRECT O_NOATIME",
    select: "epoll",
    signal: "sigtimedwait sigwaitinfo pidfd_send_signal SIGRTMIN SIGPWR",
    socket: "TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_CORK TCP_QUICKACK SO_PEERCRED AF_NETLINK",
    time: "CLOCK_BOOTTIME",
}
_ROOT = Path(__file__).parents[2]
_OURS = (str(_ROOT / "elastic_agent"), str(_ROOT / "autoscaler"))


def _refuse_linux(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        linux = str(arguments[0]).startswith(("/proc", "/sys/", "/dev/shm"))
    elif event == "ctypes.dlsym":
        linux = str(arguments[1]).startswith(("prctl", "inotify"))
    else:
        linux = event == "subprocess.Popen" and "autoscaler.subreaper" in arguments[1]
    frame = sys._getframe(1) if linux else None
    while frame and frame.f_code.co_filename.startswith((os.path.dirname(os.__file__), "<frozen")):
        frame = None if "site-packages" in frame.f_code.co_filename else frame.f_back
    if frame and frame.f_code.co_filename.startswith(_OURS):
        print(f"Only on Linux: {event} {arguments} in {frame.f_code.co_filename}")
        raise FileNotFoundError(arguments)


def main():
    assert not [name for name in sys.modules if name.startswith(("elastic_agent", "autoscaler"))]
    for module, names in _ONLY_ON_LINUX.items():
        for name in names.split():
            vars(module).pop(name, None)
    sys.addaudithook(_refuse_linux)

    from elastic_agent.cli.app import app
    from elastic_agent.protocol.errors import ElasticError
    from elastic_agent.storage.locations import on_own_disk
    from tests.rig.account import Account, launch
    from tests.rig.jobs_api import JobsApi

    def run(line):
        print("$", line)
        assert not app(line.split(), standalone_mode=False)

    patch, account, real = pytest.MonkeyPatch(), Account(), BaseClient._make_api_call
    patch.setattr(BaseClient, "_make_api_call", lambda client, *call: account.answer(*call) or real(client, *call))
    cluster = JobsApi(patch)
    with mock_aws():
        run("init --yes --gpu-types g5.xlarge")
        launch(cluster="elastic-train")
        run("submit code/job.py --name mine --detach")
        cluster.end("succeeded")
        for command in ("list", "status mine", "logs mine --follow"):
            run(command)
    for command in ("status", "logs", "events", "metrics", "report", "download --checkpoint", "export"):
        run(f"{command} elastic --local --storage storage")

    with pytest.raises(FileNotFoundError):  # This shows that a use of Linux would have been caught.
        on_own_disk(Path())

    patch.setattr(sys, "platform", "darwin")
    for command in ("submit code/job.py --local", "verify code/job.py"):
        with pytest.raises(ElasticError, match="needs Linux"):
            run(command)


if __name__ == "__main__":
    main()
