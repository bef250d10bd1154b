"""`elastic-train doctor`, against an account that `init` has set up and that then has one thing wrong."""

from unittest import mock

import pytest
from botocore.exceptions import ClientError
from typer.testing import CliRunner

from elastic_agent.aws import template
from elastic_agent.aws.doctor import launches
from elastic_agent.cli.app import app
from elastic_agent.protocol.errors import ElasticError
from tests.rig.account import BUCKET, FILE, client, run


@pytest.fixture(autouse=True)
def set_up(account):
    assert "No check failed. Start the cluster with: ray up cluster.yaml" in run("--gpu-types=g5.xlarge")


def doctor(*arguments):
    """Returns the findings that are not ok, each on one line, and checks the exit code against them."""
    result = CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)
    lines = [" ".join(line.split()) for line in result.output.replace("\n" + " " * 15, " ").splitlines()[:-1]]
    assert result.exit_code == any(line.startswith("FAILED") for line in lines)
    return [line for line in lines if not line.startswith("ok")]


def edit(old, new):
    assert old in FILE.read_text()
    FILE.write_text(FILE.read_text().replace(old, new))


def test_a_good_account_passes_and_nothing_is_launched(account):
    account.calls.clear()
    assert doctor() == []
    assert account.writes() == [] and account.calls.count("DryRun") == 3
    assert client("ec2").describe_instances()["Reservations"] == []

    other = FILE.rename("other.yaml")
    assert doctor("--cluster", str(other)) == []
    with pytest.raises(ElasticError, match="Run `elastic-train init`"):
        doctor()


def test_bad_credentials_end_the_checks(account):
    account.refusals["GetCallerIdentity"] = "ExpiredToken"
    (finding,) = doctor()
    assert finding.startswith("FAILED Credentials") and "aws sso login" in finding


def test_a_refused_look_up_is_neither_passed_nor_failed(account):
    account.refusals = {"HeadBucket": "403", "GetServiceQuota": "AccessDeniedException"}
    account.refusals |= {"GetInstanceProfile": "AccessDenied"}
    account.refusals |= dict.fromkeys(("DescribeImages", "DescribeSubnets"), "UnauthorizedOperation")
    findings = doctor()
    assert len(findings) == 11
    assert all(finding.startswith("unchecked") and "may not call" in finding for finding in findings)


def test_no_default_vpc():
    ec2 = client("ec2")
    for subnet in ec2.describe_subnets()["Subnets"]:
        ec2.delete_subnet(SubnetId=subnet["SubnetId"])
    assert "create-default-subnet" in doctor()[0]
    ec2.delete_vpc(VpcId=ec2.describe_vpcs()["Vpcs"][0]["VpcId"])
    network, *launches = doctor()
    assert network.startswith("FAILED") and network.endswith("aws ec2 create-default-vpc --region us-east-1")
    assert [launch.split()[0] for launch in launches] == ["unchecked"] * 3


def test_security_groups_choose_the_vpc_of_every_node_type(account):
    ec2 = client("ec2")
    vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
    group = ec2.create_security_group(GroupName="mine", Description="mine", VpcId=vpc)["GroupId"]
    edit("InstanceType: m5.large", f"InstanceType: m5.large\n      SecurityGroupIds: [{group}]")
    assert doctor()[0].startswith(f"FAILED Network: The security groups {group}")
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.0.0.0/24", AvailabilityZone="us-east-1b")["Subnet"]["SubnetId"]
    assert f"Ray looks only in {vpc}" in doctor()[0]

    ec2.modify_subnet_attribute(SubnetId=subnet, MapPublicIpOnLaunch={"Value": True})
    answer, tried = account.answer, []
    account.answer = lambda operation, arguments: (
        tried.append(arguments.get("SubnetId")) or answer(operation, arguments)
    )
    assert doctor() == [] and list(filter(None, tried)) == [subnet] * 3


def test_quotas(account):
    account.quota = 8.0
    assert [finding.split()[0] for finding in doctor() if "too few for 4 nodes" in finding] == ["warning"] * 2
    account.quota = 0.0
    head, spot, on_demand = doctor()
    assert head.startswith("FAILED On-demand quota for m5.large")
    assert spot.startswith("FAILED") and spot.endswith("--quota-code L-3819A6DF --desired-value 32")
    assert on_demand.startswith("warning") and "--on-demand-after" in on_demand


def test_a_quota_below_one_multi_gpu_node_fails_and_init_says_so(account):
    account.quota = 32.0
    output = run("--gpu-types=g5.12xlarge")
    assert "g5.12xlarge (4 GPUs)" in output and "32 vCPUs, so none of these can launch" in output
    assert "1 check failed" in output and "ray up" not in output


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (None, "FAILED Image: This account sees no image"),
        ({"Platform": "windows"}, "FAILED Image: ami-12c6146b is a Windows image"),
        ({"RootDeviceName": "/dev/xvda"}, "warning Image: The disk of head would go unused"),
        ({"BlockDeviceMappings": [{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 120}}]}, "Raise the VolumeSize"),
    ],
)
def test_images(account, facts, expected):
    account.image_facts = facts and account.image_facts | facts
    (finding,) = doctor()
    assert expected in finding


def test_a_missing_bucket_policy_and_profile_are_repaired_by_init():
    iam = client("iam")
    client("s3").delete_bucket(Bucket=BUCKET)
    iam.delete_role_policy(RoleName=template.HEAD_ROLE, PolicyName="autoscaling-us-east-1")
    iam.remove_role_from_instance_profile(InstanceProfileName=template.WORKER_ROLE, RoleName=template.WORKER_ROLE)
    findings = doctor()
    assert len(findings) == 3
    assert all(finding.startswith("FAILED") and "`elastic-train init" in finding for finding in findings)
    assert "No check failed." in run()


def test_a_refused_dry_run(account):
    account.refusals["RunInstances"] = "PendingVerification"
    assert ["AWS's own words (PendingVerification). Wait for" in finding for finding in doctor()] == [True] * 3
    account.refusals["RunInstances"] = "UnauthorizedOperation"
    head, *workers = doctor()
    assert head.startswith("FAILED") and "iam:PassRole" in head
    assert [worker.split()[0] for worker in workers] == ["unchecked"] * 2


def test_a_profile_that_ec2_has_yet_to_learn_of_is_waited_for(account):
    answer, late = account.answer, [{"Code": "InvalidParameterValue", "Message": "Invalid IAM Instance Profile name"}]

    def late_once(operation, arguments):
        if operation == "RunInstances" and late:
            raise ClientError({"Error": late.pop()}, operation)
        return answer(operation, arguments)

    account.answer = late_once
    assert (doctor(), late) == ([], [])


def test_mistakes_in_an_edited_file(account):
    edit("InstanceMarketOptions: {MarketType: spot}", "InstanceMarketOptions: {MarketTyp: spot}\n      DryRun: false")
    (finding,) = doctor()
    assert finding.startswith("FAILED Launch of spot-g5-xlarge") and "MarketTyp" in finding
    edit("MarketTyp:", "MarketType:")
    assert doctor() == [] and client("ec2").describe_instances()["Reservations"] == []
    edit("      InstanceType: m5.large\n", "")
    (finding,) = doctor()
    assert "lacks 'InstanceType'" in finding


def test_one_node_types_subnets_choose_the_vpc_of_the_others():
    ec2 = client("ec2")
    vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.0.0.0/24", AvailabilityZone="us-east-1b")["Subnet"]["SubnetId"]
    ec2.modify_subnet_attribute(SubnetId=subnet, MapPublicIpOnLaunch={"Value": True})
    edit("InstanceType: m5.large", f"InstanceType: m5.large\n      SubnetIds: [{subnet}]")
    tried = []
    ec2_call = launches.DryRuns._launch
    with mock.patch.object(launches.DryRuns, "_launch", lambda *call: tried.append(call[-1]) or ec2_call(*call)):
        assert doctor() == [] and tried == [subnet] * 3
