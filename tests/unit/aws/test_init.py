"""`elastic-train init`, and the tunnel to the cluster that it describes, against moto."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from autoscaler.local import free_ports
from elastic_agent.aws import cluster_file, template, tunnel
from elastic_agent.protocol.errors import ElasticError
from tests.rig.account import BUCKET, FILE, client, launch, run, write_file
from tests.rig.story import wait_for

KEY = "arn:aws:kms:us-east-1:123456789012:key/1234abcd-12ab-34cd-56ef-1234567890ab"
pytestmark = pytest.mark.usefixtures("account")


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


def old_version_rules():
    rules = client("s3").get_bucket_lifecycle_configuration(Bucket=BUCKET)["Rules"]
    return [rule for rule in rules if "NoncurrentVersionExpiration" in rule]


def test_old_versions_expire_only_under_the_jobs_prefix():
    (s3 := client("s3")).create_bucket(Bucket=BUCKET)
    s3.put_bucket_versioning(Bucket=BUCKET, VersioningConfiguration={"Status": "Enabled"})
    for key in ("jobs/first/runs/000001/run.json", "jobs/first/write-test", "jobs-of-mine/notes"):
        s3.put_object(Bucket=BUCKET, Key=key)
    output = run()
    assert "keeps old versions" not in output and "under jobs/ (those that exist now too)" in output
    (rule,) = old_version_rules()
    assert (rule["Filter"], rule["Expiration"]) == ({"Prefix": "jobs/"}, {"ExpiredObjectDeleteMarker": True})


@pytest.mark.parametrize("key", ["jobs/notes.txt", "jobs/spark/notes.txt", "jobs/big/best.pt"])
def test_a_prefix_that_holds_the_users_own_objects_keeps_its_old_versions(key):
    (s3 := client("s3")).create_bucket(Bucket=BUCKET)
    s3.put_bucket_versioning(Bucket=BUCKET, VersioningConfiguration={"Status": "Enabled"})
    s3.put_object(Bucket=BUCKET, Key="jobs/big/runs/000001/run.json")
    s3.put_object(Bucket=BUCKET, Key=key)
    s3.delete_object(Bucket=BUCKET, Key=key)
    assert "keeps old versions, so pruned checkpoints stay billed" in run()
    assert old_version_rules() == []


@pytest.mark.parametrize(
    ("scope", "added"),
    [
        ({"Filter": {}}, False),
        ({"Prefix": "jo"}, False),
        ({"Filter": {"Prefix": "jobs/big/"}}, False),
        ({"Filter": {"And": {"Prefix": "jobs/", "Tags": [{"Key": "keep", "Value": "yes"}]}}}, False),
        ({"Filter": {"And": {"Prefix": "logs/", "Tags": [{"Key": "keep", "Value": "yes"}]}}}, True),
    ],
)
def test_the_owners_rule_for_old_versions_is_not_undercut(scope, added):
    (s3 := client("s3")).create_bucket(Bucket=BUCKET)
    rule = {"ID": "mine", "Status": "Enabled", "NoncurrentVersionExpiration": {"NoncurrentDays": 90}} | scope
    s3.put_bucket_lifecycle_configuration(Bucket=BUCKET, LifecycleConfiguration={"Rules": [rule]})
    run()
    assert [rule["NoncurrentVersionExpiration"]["NoncurrentDays"] for rule in old_version_rules()] == [90] + [1] * added


def test_a_rule_that_is_added_during_the_question_is_kept_and_not_undercut(monkeypatch):
    (s3 := client("s3")).create_bucket(Bucket=BUCKET)
    rule = {"ID": "mine", "Status": "Enabled", "Filter": {}, "NoncurrentVersionExpiration": {"NoncurrentDays": 90}}
    rules = {"Bucket": BUCKET, "LifecycleConfiguration": {"Rules": [rule]}}
    monkeypatch.setattr("typer.confirm", lambda _: s3.put_bucket_lifecycle_configuration(**rules))
    run()
    kept = s3.get_bucket_lifecycle_configuration(Bucket=BUCKET)["Rules"]
    assert [each["ID"] for each in kept] == ["mine", "elastic-train-abandoned-uploads"]


def test_the_head_may_list_zones_and_end_its_cluster():
    run()
    instances = "arn:aws:ec2:us-east-1:123456789012:instance/*"
    needed = {("ec2:DescribeSubnets", "*"), ("ec2:DescribeInstances", "*"), ("ec2:TerminateInstances", instances)}
    assert needed <= set(granted(template.HEAD_ROLE))


def test_a_bucket_that_only_the_file_names_is_granted_and_not_changed(account):
    run()
    client("s3").create_bucket(Bucket="team")
    FILE.write_text(FILE.read_text().replace(BUCKET, "team"))
    account.calls.clear()
    run()
    assert set(account.writes()) == {"PutRolePolicy"}
    assert ("s3:PutObject", "arn:aws:s3:::team/*") in granted(template.WORKER_ROLE)

    account.refusals = {"HeadBucket": "403", "GetBucketEncryption": "AccessDenied"}
    assert "Done" in run("--kms-key", KEY)
    account.refusals = {}
    assert "Block all public access to s3://team" in run("--bucket=team")


def granted(role):
    """Each action that the role's policies allow, with its resource."""
    iam = client("iam")
    return {
        (action, resource)
        for title in iam.list_role_policies(RoleName=role)["PolicyNames"]
        for statement in iam.get_role_policy(RoleName=role, PolicyName=title)["PolicyDocument"]["Statement"]
        for action in statement["Action"]
        for resource in statement["Resource"]
    }


def test_named_buckets_and_keys_become_readable_and_stay_so():
    run()
    before = {role: granted(role) for role in (template.WORKER_ROLE, template.HEAD_ROLE)}
    run("--read-bucket", " S3://data/", "--read-bucket=arn:aws:s3:::more, data", "--kms-key", KEY)
    assert "Nothing to change" in run()
    reads = {("s3:ListBucket", f"arn:aws:s3:::{name}") for name in ("data", "more")}
    reads |= {("s3:GetObject", f"{arn}/*") for _, arn in reads} | {("kms:Decrypt", KEY)}
    assert all(granted(role) - held == reads for role, held in before.items())


def test_the_key_of_the_jobs_own_bucket_may_also_encrypt():
    (s3 := client("s3")).create_bucket(Bucket=BUCKET)
    rule = {"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": KEY}}
    s3.put_bucket_encryption(Bucket=BUCKET, ServerSideEncryptionConfiguration={"Rules": [rule]})
    assert "as --kms-key" in run()
    assert "as --kms-key" not in run("--kms-key", KEY, "--kms-key", KEY.replace("1234abcd", "5678abcd"))
    assert {key for action, key in granted(template.WORKER_ROLE) if action == "kms:GenerateDataKey"} == {KEY}


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        (None, "sees no image ami-0a in us-east-1"),
        ({"Architecture": "arm64"}, "arm64"),
        ({"State": "pending"}, "pending"),
    ],
)
def test_an_image_that_cannot_launch_is_refused_before_any_change(account, facts, message):
    account.image_facts = facts and account.image_facts | facts
    with pytest.raises(ElasticError, match=f"{message}.*--image latest"):
        run("--image=ami-0a")
    assert account.writes() == [] and not FILE.exists()


def test_the_disk_is_the_images_root_and_holds_it(account):
    disks = [{"DeviceName": "/dev/xvda", "Ebs": {"VolumeSize": 200}}]
    account.image_facts |= {"RootDeviceName": "/dev/xvda", "BlockDeviceMappings": disks}
    assert "No check failed" in run()
    for node in cluster_file.load(FILE)["available_node_types"].values():
        (disk,) = node["node_config"]["BlockDeviceMappings"]
        assert (disk["DeviceName"], disk["Ebs"]["VolumeSize"]) == ("/dev/xvda", 220)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--region=virginia", "--region takes"),
        ("--bucket=My_Bucket", "--bucket takes"),
        ("--read-bucket=*", "--read-bucket takes"),
        ("--read-bucket=s3://data/images", "whole bucket"),
        ("--kms-key=arn:aws:kms:us-east-1:123456789012:key/*", "--kms-key takes"),
        ("--kms-key=alias/mine", "describe-key"),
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


@pytest.mark.parametrize("then", ["", "os.fork() or os._exit(len(sys.stdin.read()))"], ids=["alone", "forked"])
def test_ssh_ends_when_the_command_is_killed(after_ray_up, then):
    (port,) = free_ports(1)
    command = ["ssh", "-L", f"127.0.0.1:{port}:127.0.0.1:8265"]
    start = f"import os, sys; from elastic_agent.aws import tunnel; ssh = tunnel._Ssh({command}, sys.stderr)"
    program = f"{start}\n{then}\nprint(flush=True); sys.stdin.read()"

    def ended():
        try:
            return ssh.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    # A forked child lives until the end of this block closes its input.
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        ssh = psutil.Process(ssh_behind(f"http://127.0.0.1:{port}")[0])
        owner.kill()
        wait_for(ended, "the end of ssh", 10)
