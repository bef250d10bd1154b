"""The test's view of a fake AWS account: it runs the user's commands, boots the hosts, and paces the job's steps."""

import subprocess
import threading
import time

from tests.cloud import ec2, minio
from tests.cloud.host import Host
from tests.rig.s3 import CREDENTIALS
from tests.rig.story import Cue, Trace, wait_for

AWS_SETTINGS = CREDENTIALS | {"AWS_ENDPOINT_URL": ec2.URL, "AWS_ENDPOINT_URL_S3": minio.URL}
_STEP_SECONDS = 1


class Cloud:
    def __init__(self, folder, monkeypatch):
        self._folder, self._start, self._background = folder / "hosts", time.monotonic(), None
        self._folder.mkdir()
        self._hurry = threading.Event()
        self._pace = Cue(lambda host, visit: self._hurry.wait(_STEP_SECONDS), at="before", times=float("inf"))
        self.trace = Trace(self._folder / "trace.jsonl")
        self.ec2 = ec2.Ec2(monkeypatch, self._boot)

    def _boot(self, instance, public_key):
        self.note(f"{instance.id} ({instance.instance_type}) boots at {instance.private_ip}")
        env = AWS_SETTINGS | {"STORY_TRACE": str(self.trace.path)}
        return Host(instance, public_key, self._folder, env, [self._pace])

    def hurry(self):
        self._hurry.set()

    def note(self, text):
        print(f"[{time.monotonic() - self._start:5.1f} s] {text}", flush=True)

    def run(self, *command, check=True):
        """Runs a command to its end, and returns its exit code and its output."""
        self.note(" ".join(command))
        # The output goes to a file, since SSH connections that linger would hold a pipe open.
        with (self._folder.parent / "screen").open("w+") as screen:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=screen, stderr=screen, timeout=180)
            screen.seek(0)
            print(text := screen.read(), flush=True)
        assert not self.ec2.errors
        assert not (check and done.returncode), f"{command} failed."
        return done.returncode, text

    def start(self, *command):
        """Runs the job's command in the background. If that ends early, `until` fails the test."""
        self.note(" ".join(command))
        with (self._folder.parent / "job-screen").open("w") as screen:
            self._background = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=screen, stderr=screen)

    @property
    def screen(self):
        return (self._folder.parent / "job-screen").read_text()

    def until(self, condition, what, seconds=150):
        def holds():
            assert not self.ec2.errors
            assert self._hurry.is_set() or self._background.poll() is None, f"The job ended before {what}."
            time.sleep(0.2)  # Poll slowly, to leave the processor to the hosts.
            return condition()

        value = wait_for(holds, what, seconds)
        self.note(what)
        return value

    def exit_code(self):
        return self._background.poll()

    def close(self):
        if self._background:
            self._background.kill()
            self._background.wait()
            print(self.screen)
        self.ec2.close()
        self.note(f"Each host's files, with Ray's logs under tmp/ray, are in {self._folder}")
