"""The test's view of a fake AWS account: it runs the user's commands, boots the hosts, and paces the job's steps."""

import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import boto3
import yaml

from tests.cloud import ec2, minio
from tests.cloud.host import Host
from tests.rig.s3 import CREDENTIALS
from tests.rig.story import JOBS, Cue, Trace, wait_for

AWS_SETTINGS = CREDENTIALS | {"AWS_ENDPOINT_URL": ec2.URL, "AWS_ENDPOINT_URL_S3": minio.URL}
ZONES = "us-east-1a", "us-east-1b"
_STEP_SECONDS = 1


class Cloud:
    def __init__(self, folder, monkeypatch):
        self.shared = folder / "hosts"  # Every host can see it.
        self._start, self._background = time.monotonic(), None
        self.shared.mkdir()
        self._hurry = threading.Event()
        self._pace = Cue(lambda host, visit: self._hurry.wait(_STEP_SECONDS), at="before", times=float("inf"))
        self.trace = Trace(self.shared / "trace.jsonl")
        self.ec2 = ec2.Ec2(monkeypatch, self._boot)

    def _boot(self, instance, public_key):
        self.note(f"{instance.id} ({instance.instance_type}) boots at {instance.private_ip}")
        env = AWS_SETTINGS | {"STORY_TRACE": str(self.trace.path), "ELASTIC_TRAIN_AUTOSCALER_TIMEOUT": "20"}
        return Host(instance, public_key, self.shared, env, [self._pace])

    def start_cluster(self, types, nodes, worker_set_up=(), **settings):
        """Runs `init` and `ray up`, for a cluster in two zones."""
        shutil.copy(JOBS / "train.py", "job.py")
        for module in ("points.py", "recipe.py"):
            shutil.copy(JOBS / module, module)
        choices = ["--region", ec2.REGION, "--gpu-types", ",".join(types), "--max-nodes", str(nodes)]
        images = boto3.client("ec2").describe_images()["Images"]  # moto lists no Deep Learning image.
        image = next(each["ImageId"] for each in images if each["Name"].startswith("ubuntu/"))
        # MinIO supports neither a public access block nor a rule for uploads. So `init` makes its bucket in moto, and
        # MinIO gets a plain bucket of the same name.
        self.run("env", "-u", "AWS_ENDPOINT_URL_S3", "elastic-train", "init", *choices, "--image", image, "--yes")
        (bucket,) = boto3.client("s3", endpoint_url=ec2.URL).list_buckets()["Buckets"]
        boto3.client("s3").create_bucket(Bucket=bucket["Name"])

        # The rig has no package index and no public addresses.
        config = yaml.safe_load(Path("cluster.yaml").read_text()) | settings
        config["setup_commands"] = [f"ln -sfn {sys.prefix} ~/venv"]
        config["worker_setup_commands"] = list(worker_set_up)
        config["provider"] |= {"use_internal_ips": True, "availability_zone": ",".join(ZONES)}
        Path("cluster.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        self.run("ray", "up", "--yes", "cluster.yaml")
        assert [head.lifecycle for head in self.ec2.instances()] == [None]

    def hurry(self):
        self._hurry.set()

    def note(self, text):
        print(f"[{time.monotonic() - self._start:5.1f} s] {text}", flush=True)

    def run(self, *command, check=True):
        """Runs a command to its end, and returns its exit code and its output."""
        self.note(" ".join(command))
        # The output goes to a file, since SSH connections that linger would hold a pipe open.
        with (self.shared.parent / "screen").open("w+") as screen:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=screen, stderr=screen, timeout=300)
            screen.seek(0)
            print(text := screen.read(), flush=True)
        assert not self.ec2.errors
        assert not (check and done.returncode), f"{command} failed."
        return done.returncode, text

    def start(self, *command):
        """Runs the job's command in the background. If that ends early, `until` fails the test."""
        self.note(" ".join(command))
        with (self.shared.parent / "job-screen").open("w") as screen:
            self._background = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=screen, stderr=screen)

    @property
    def screen(self):
        return (self.shared.parent / "job-screen").read_text()

    def until(self, condition, what, seconds=150):
        def holds():
            assert not self.ec2.errors
            self.ec2.obey_shutdowns()
            if self._background and not self._hurry.is_set():
                assert self._background.poll() is None, f"The job ended before {what}."
            time.sleep(0.2)  # Poll slowly, to leave the processor to the hosts.
            return condition()

        value = wait_for(holds, what, seconds)
        self.note(what)
        return value

    def exit_code(self):
        return self._background.poll()

    def abandon(self):
        """Ends the job's command, as closing the laptop would."""
        if self._background:
            self._background.kill()
            self._background.wait()
            self._background = None
            print(self.screen)

    def close(self):
        self.abandon()
        self.ec2.close()
        self.note(f"Each host's files, with Ray's logs under tmp/ray, are in {self.shared}")
