"""`elastic-train init`, and the tunnel to the cluster that it describes, against moto."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import boto3
import psutil
import pytest
import typer
import yaml
from botocore.client import BaseClient
from moto import mock_aws
from typer.testing import CliRunner

from elastic_agent.aws import cluster_file, offers, template, tunnel
from elastic_agent.cli.commands.init import init
from elastic_agent.protocol.errors import ElasticError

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
    """Records the calls to moto, and answers the two for which moto has no data."""

    def __init__(self):
        self.calls, self.quota, self.image = [], 64.0, IMAGE

    def answer(self, operation, arguments):
        self.calls.append(operation)
        if operation == "GetServiceQuota" and self.quota is not None:
            return {"Quota": {"Value": self.quota}}
        if operation == "GetParameter" and arguments["Name"] == offers.IMAGE_PARAMETER and self.image:
            return {"Parameter": {"Value": self.image}}
        return None

    def writes(self):
        return [call for call in self.calls if not call.startswith(("Get", "Describe", "Head"))]


@pytest.fixture(scope="module")
def session():
    return boto3.Session(region_name="us-east-1")


@pytest.fixture(autouse=True)
def account(tmp_path, monkeypatch, session):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    # Each new session would parse the services' descriptions again, which takes most of a second.
    loader = session._session.get_component("data_loader")
    monkeypatch.setattr("botocore.session.create_loader", lambda path=None: loader)
    account, real = Account(), BaseClient._make_api_call
    monkeypatch.setattr(BaseClient, "_make_api_call", lambda c, *call: account.answer(*call) or real(c, *call))
    with mock_aws():
        yield account


def client(service):
    return boto3.Session().client(service)


def run(*arguments, answer="y\n"):
    app = typer.Typer()
    app.command()(init)
    return CliRunner().invoke(app, arguments, input=answer, catch_exceptions=False).output


def test_sets_up_an_empty_account_once(account):
    assert f"Create the bucket s3://{BUCKET}" in run()
    s3, iam = client("s3"), client("iam")
    assert all(s3.get_public_access_block(Bucket=BUCKET)["PublicAccessBlockConfiguration"].values())
    assert "AbortIncompleteMultipartUpload" in s3.get_bucket_lifecycle_configuration(Bucket=BUCKET)["Rules"][0]
    actions = {}
    for name, node_type in cluster_file.load(cluster_file.choose(None))["available_node_types"].items():
        profile = iam.get_instance_profile(InstanceProfileName=node_type["node_config"]["IamInstanceProfile"]["Name"])
        role = profile["InstanceProfile"]["Roles"][0]["RoleName"]
        actions[name] = {
            action
            for title in iam.list_role_policies(RoleName=role)["PolicyNames"]
            for statement in iam.get_role_policy(RoleName=role, PolicyName=title)["PolicyDocument"]["Statement"]
            for action in statement["Action"]
        }
    assert {"ec2:RunInstances", "iam:PassRole", "iam:CreateServiceLinkedRole", "s3:PutObject"} <= actions.pop("head")
    assert all("s3:PutObject" in held and all(a.startswith("s3:") for a in held) for held in actions.values())

    before, account.image = FILE.read_bytes(), "ami-0123"
    account.calls.clear()
    assert "Nothing to change" in run(answer="")
    assert account.writes() == [] and FILE.read_bytes() == before


def test_options_reach_the_file_and_replace_the_placeholders(account):
    FILE.write_text(template.render(template.ClusterSettings()), newline="\r\n")
    types = "g5.12xlarge, g4dn.xlarge"
    run("--region=us-west-2", f"--gpu-types={types}", "--bucket=s3://mine/", "--max-nodes=3", "--image=ami-0a", "-y")
    config = cluster_file.load(FILE)
    assert list(config["available_node_types"])[1:3] == ["spot-g5-12xlarge", "spot-g4dn-xlarge"]
    assert config["available_node_types"]["spot-g5-12xlarge"]["resources"] == {"CPU": 48, "GPU": 4}
    assert config["provider"]["availability_zone"].startswith("us-west-2a,us-west-2b")
    assert "=s3://mine/jobs ELASTIC_TRAIN_MAX_NODES=3;" in config["head_start_ray_commands"][-1]
    assert all(Path(folder, "__init__.py").is_file() for folder in config["file_mounts"].values())
    assert config["max_workers"] == 6 and "GetParameter" not in account.calls


@pytest.mark.parametrize("answer", ["n\n", ""])
def test_changes_nothing_without_consent(account, answer):
    with pytest.raises(ElasticError, match="Nothing was changed"):
        run(answer=answer)
    assert account.writes() == [] and not FILE.exists()


def test_keeps_an_edited_file_and_a_buckets_own_rules():
    FILE.write_text(edited := template.render(template.ClusterSettings()) + "# mine\n")
    (s3 := client("s3")).create_bucket(Bucket=BUCKET)
    rule = {"ID": "mine", "Status": "Enabled", "Filter": {"Prefix": "logs/"}, "Expiration": {"Days": 9}}
    s3.put_bucket_lifecycle_configuration(Bucket=BUCKET, LifecycleConfiguration={"Rules": [rule]})
    assert "has been edited" in run("--yes")
    assert FILE.read_text() == edited
    assert s3.get_bucket_lifecycle_configuration(Bucket=BUCKET)["Rules"][0] == rule


def test_warns_of_the_spot_quota(account):
    assert "Warning" not in run()
    for account.quota, warning in [(0.0, "none of these can launch"), (8.0, "too few"), (None, "could not be read")]:
        assert warning in run()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--region=virginia", "--region takes"),
        ("--bucket=My_Bucket", "--bucket takes"),
        ("--image=ubuntu", "--image takes"),
        ("--gpu-types=,", "--gpu-types takes"),
        ("--gpu-types=g5.xlarge,g99.large", "does not offer g99.large"),
        ("--gpu-types=m5.large", "NVIDIA GPU"),
        ("--output=absent/cluster.yaml", "Cannot write"),
        ("--max-nodes=1", "Give --image"),
    ],
)
def test_refusals_come_before_any_change(account, option, message):
    account.image = None
    with pytest.raises(ElasticError, match=message):
        run(option, "--yes")
    assert account.writes() == []


def test_no_credentials(monkeypatch):
    write_file()
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        with pytest.raises(ElasticError, match="No AWS credentials"):
            run("--yes")
        with pytest.raises(ElasticError, match="No AWS credentials"), tunnel.connect(FILE):
            pass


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


@pytest.fixture
def after_ray_up(tmp_path, monkeypatch):
    """What `ray up` leaves on the user's machine, and an ssh that contacts nothing. Gives the real ssh."""
    files = {".ssh/ray-key.pem": "key", ".ray/auth_token": "secret\n", "bin/ssh": f"#!{sys.executable}{FAKE_SSH}"}
    for name, text in files.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    Path("bin/ssh").chmod(0o700)
    real = shutil.which("ssh")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(Path(template.__file__).parents[2]))
    write_file()
    return real


def ssh_behind(url):
    deadline = time.monotonic() + 30
    while True:
        try:
            with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
                return json.loads(connection.recv(65536))
        except (OSError, ValueError):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_tunnel_reaches_the_head_reconnects_and_ends(account, after_ray_up, tmp_path):
    _, head, _ = launch(kind="worker"), launch(), launch(cluster="another")
    account.calls.clear()
    with tunnel.connect(FILE) as (url, token):
        first, arguments = ssh_behind(url)
        assert token == "secret" and os.getsid(first) != os.getsid(0)
        assert arguments[-1] == head["PublicIpAddress"] and str(tmp_path / ".ssh/ray-key.pem") in arguments
        os.kill(first, signal.SIGKILL)
        second, _ = ssh_behind(url)
    assert second != first and not psutil.pid_exists(second) and account.writes() == []
    if after_ray_up:  # With -G, ssh only checks and prints its settings.
        subprocess.run([after_ray_up, "-G", *arguments], check=True, capture_output=True)


def test_tunnel_honours_internal_addresses_and_a_token_in_the_environment(after_ray_up, monkeypatch):
    head = launch()
    write_file(use_internal_ips=True)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "other")
    with tunnel.connect(FILE) as (url, token):
        assert token == "other" and ssh_behind(url)[1][-1] == head["PrivateIpAddress"]


def test_tunnel_says_what_is_in_the_way(after_ray_up, monkeypatch):
    def refused(message):
        with pytest.raises(ElasticError, match=message), tunnel.connect(FILE):
            pass

    refused("not running in us-east-1. Start it with `ray up cluster.yaml`")
    unready = launch(status="setting-up")
    refused(r"not ready \(setting-up\)")
    client("ec2").terminate_instances(InstanceIds=[unready["InstanceId"]])
    launch()
    monkeypatch.setenv("SSH_REFUSAL", "Connection timed out")
    refused("Cannot reach the cluster's head at .*: Connection timed out")
    Path(".ray/auth_token").unlink()
    refused("token is not in")
    Path(".ssh/ray-key.pem").unlink()
    refused("SSH key .* is missing")
