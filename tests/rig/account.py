"""An AWS account in moto, inside the test's process, and the commands that a user runs against it."""

from pathlib import Path

import boto3
import typer
import yaml
from botocore.exceptions import ClientError
from typer.testing import CliRunner

from elastic_agent.aws import offers
from elastic_agent.cli.commands.init import init

IMAGE, BUCKET, FILE = "ami-12c6146b", "elastic-train-123456789012-us-east-1", Path("cluster.yaml")
# Stands in for ssh: listens where it is told to, and answers with its pid and arguments.
FAKE_SSH = """
import json, os, socket, sys
if refusal := os.environ.get("SSH_REFUSAL"):
    sys.exit(refusal)
server = socket.create_server(("127.0.0.1", int(sys.argv[sys.argv.index("-L") + 1].split(":")[1])))
while True:
    with server.accept()[0] as caller:
        caller.sendall(json.dumps([os.getpid(), sys.argv[1:]]).encode())
"""


class Account:
    """Records the calls to moto, refuses those in `refusals`, and answers those for which moto has no data."""

    def __init__(self):
        self.calls, self.quota, self.image, self.refusals = [], 64.0, IMAGE, {}
        self.image_facts = {"State": "available", "Architecture": "x86_64", "RootDeviceName": "/dev/sda1"}

    def answer(self, operation, arguments):
        self.calls.append("DryRun" if arguments.get("DryRun") else operation)
        if code := self.refusals.get(operation):
            raise ClientError({"Error": {"Code": code, "Message": "AWS's own words"}}, operation)
        if operation == "GetServiceQuota" and self.quota is not None:
            return {"Quota": {"Value": self.quota}}
        if operation == "GetParameter" and arguments["Name"] == offers.IMAGE_PARAMETER and self.image:
            return {"Parameter": {"Value": self.image}}
        if operation == "DescribeImages" and self.image_facts:
            return {"Images": [self.image_facts]}
        return None

    def writes(self):
        return [call for call in self.calls if not call.startswith(("Get", "Describe", "Head", "List", "DryRun"))]


def client(service):
    return boto3.Session().client(service)


def run(*arguments, answer="y\n"):
    app = typer.Typer()
    app.command()(init)
    return CliRunner().invoke(app, arguments, input=answer, catch_exceptions=False).output


def write_file(**provider):
    config = {"cluster_name": "mine", "auth": {"ssh_user": "ubuntu"}}
    FILE.write_text(yaml.safe_dump(config | {"provider": {"type": "aws", "region": "us-east-1", **provider}}))


def launch(cluster="mine", kind="head", status="up-to-date"):
    tags = {"ray-cluster-name": cluster, "ray-node-type": kind, "ray-node-status": status}
    specification = {"ResourceType": "instance", "Tags": [{"Key": k, "Value": v} for k, v in tags.items()]}
    started = client("ec2").run_instances(
        ImageId=IMAGE, MinCount=1, MaxCount=1, KeyName="ray-key", TagSpecifications=[specification]
    )
    return started["Instances"][0]
