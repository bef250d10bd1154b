"""The look-ups, against moto and botocore's Stubber, which checks each call against AWS's description."""

import json
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import boto3
import pytest
from botocore.stub import ANY, Stubber
from moto import mock_aws

from autoscaler import prices
from autoscaler.billing import Product
from autoscaler.node_types import CONFIG_VARIABLE, AwsCluster, read_node_types
from elastic_agent.aws import policies

SPOT = Product("g6.xlarge", "eu-west-1b")


def at(seconds):
    return datetime.fromtimestamp(seconds, UTC)


class Aws:
    def __init__(self, clients):
        self.ec2, self.pricing = Stubber(clients["ec2"]), Stubber(clients["pricing"])

    def lists(self, **changes):
        instance = {
            "InstanceId": "i-1",
            "InstanceType": "g6.xlarge",
            "InstanceLifecycle": "spot",
            "Placement": {"AvailabilityZone": "eu-west-1b"},
            "PrivateIpAddress": "10.0.0.1",
            "LaunchTime": at(1000),
            "Tags": [{"Key": "ray-node-type", "Value": "worker"}],
        }
        filters = [{"Name": "tag:ray-cluster-name", "Values": ["c"]}, ANY]
        answer = {"Reservations": [{"Instances": [instance | changes]}]}
        self.ec2.add_response("describe_instances", answer, {"Filters": filters})

    def has_history(self, *pages):
        asked = {"InstanceTypes": ["g6.xlarge"], "AvailabilityZone": "eu-west-1b", "StartTime": at(1000)}
        asked["ProductDescriptions"] = ANY
        for number, page in enumerate(pages, 1):
            rows = [{"Timestamp": at(when), "SpotPrice": price} for when, price in page.items()]
            token = "more" * (number < len(pages))
            self.ec2.add_response("describe_spot_price_history", {"SpotPriceHistory": rows, "NextToken": token}, asked)
            asked = asked | {"NextToken": token}

    def charges(self, *amounts):
        dimensions = ({"a.b.c": {"unit": "Hrs", "pricePerUnit": {"USD": amount}}} for amount in amounts)
        items = [json.dumps({"terms": {"OnDemand": {"a.b": {"priceDimensions": each}}}}) for each in dimensions]
        last = {"instanceType": "g6.xlarge", "regionCode": "eu-west-1"}
        filters = [ANY] * 5 + [{"Type": "TERM_MATCH", "Field": name, "Value": value} for name, value in last.items()]
        self.pricing.add_response(
            "get_products", {"PriceList": items}, {"ServiceCode": "AmazonEC2", "Filters": filters}
        )


@pytest.fixture(scope="module")
def clients():
    session = boto3.Session()
    return {service: session.client(service) for service in ("ec2", "pricing")}


@pytest.fixture
def aws(clients, monkeypatch):
    monkeypatch.setattr("boto3.Session", lambda **_: SimpleNamespace(client=lambda service, **_: clients[service]))
    aws = Aws(clients)
    with aws.ec2, aws.pricing:
        yield aws
        aws.ec2.assert_no_pending_responses()
        aws.pricing.assert_no_pending_responses()


@pytest.fixture
def book():
    return prices.PriceBook(AwsCluster("c", "eu-west-1", 120), 4)


def test_a_spot_price_changes_over_an_instances_life_and_is_cached(aws, book):
    aws.lists()
    aws.has_history({2800: "0.600000"}, {10: "0.400000"})
    aws.charges("0.0000000000", "0.9000000000")
    book.refresh(5000)
    [instance], quotes = book.billing.instances, book.billing.quotes
    assert (instance.address, instance.product, instance.launched, instance.head) == ("10.0.0.1", SPOT, 1000, False)
    assert instance.zone == "eu-west-1b"
    assert [quotes[each].cost(1000, 4600) for each in (SPOT, SPOT.on_demand)] == pytest.approx([0.5, 0.9])

    aws.lists()
    book.refresh(5010)
    assert (book.billing.listed_at, book.billing.quotes, book.billing.problem) == (5010, quotes, None)
    aws.lists()
    aws.has_history({5100: "0.7", 2800: "0.6", 10: "0.4"})
    book.refresh(5000 + prices.SPOT_KEPT)
    assert book.billing.quotes[SPOT].price == 0.7


@pytest.mark.parametrize("amounts", [(), ("0.9", "1.1"), ("0",), ("NaN",), ("free",)])
def test_no_price_is_made_up(aws, book, amounts):
    aws.lists()
    aws.has_history({})
    aws.charges(*amounts)
    book.refresh(5000)
    assert book.billing.quotes == {}
    assert book.billing.problem == "the head cannot look up the price of g6.xlarge spot in eu-west-1b (EC2 lists none)"


@pytest.mark.parametrize("changes", [{"PlatformDetails": "Ubuntu Pro"}, {"InstanceLifecycle": "capacity-block"}])
def test_other_terms_do_not_get_the_price_of_plain_linux(aws, book, changes):
    aws.lists(**changes)
    book.refresh(5000)
    assert book.billing.quotes == {} and next(iter(changes.values())) in book.billing.problem


def test_a_refusal_names_the_remedy_and_is_tried_again(aws, book):
    aws.lists()
    aws.ec2.add_client_error("describe_spot_price_history", "UnauthorizedOperation")
    aws.charges("0.9")
    book.refresh(5000)
    assert "(UnauthorizedOperation). `elastic-train init` allows it" in book.billing.problem
    aws.ec2.add_client_error("describe_instances", "RequestLimitExceeded")
    book.refresh(5010)
    assert (book.billing.listed_at, len(book.billing.instances)) == (5000, 1)
    aws.lists()
    aws.has_history({10: "0.4"})
    book.refresh(5000 + prices.RETRY_AFTER)
    assert (book.billing.quotes[SPOT].price, book.billing.problem) == (0.4, None)


def test_moto_lists_this_clusters_instances_and_their_spot_price(book, monkeypatch):
    monkeypatch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setattr(book, "on_demand_price", lambda _: 0.9)  # moto has no price list.
    product = Product("g5.xlarge", "eu-west-1b")
    with mock_aws():
        ec2 = boto3.Session().client("ec2", region_name="eu-west-1")

        def launch(cluster, kind, **more):
            tags = [{"Key": "ray-cluster-name", "Value": cluster}, {"Key": "ray-node-type", "Value": kind}]
            more |= {"TagSpecifications": [{"ResourceType": "instance", "Tags": tags}], "MinCount": 1, "MaxCount": 1}
            more |= {"ImageId": "ami-1", "InstanceType": "g5.xlarge", "Placement": {"AvailabilityZone": "eu-west-1b"}}
            return ec2.run_instances(**more)["Instances"][0]["InstanceId"]

        head, spot = launch("c", "head"), launch("c", "worker", InstanceMarketOptions={"MarketType": "spot"})
        ec2.terminate_instances(InstanceIds=[launch("c", "worker")])
        launch("another", "worker")
        book.refresh(time.time())
    found = {each.id: (each.product, each.head) for each in book.billing.instances}
    assert found == {head: (product.on_demand, True), spot: (product, False)}
    assert book.billing.problem is None and 0 < book.billing.quotes[product].price < 0.9


def test_the_head_may_ask():
    statements = policies.autoscaling(policies.Account("1", "aws"), "eu-west-1")["Statement"]
    anywhere = {action for each in statements if each["Resource"] == ["*"] for action in each["Action"]}
    assert {"ec2:DescribeInstances", "ec2:DescribeSpotPriceHistory", "pricing:GetProducts"} <= anywhere


@pytest.mark.parametrize(
    ("provider", "expected"),
    [
        ("{type: aws, region: eu-west-1}", AwsCluster("c", "eu-west-1", 120)),
        ("{type: aws, region: cn-north-1}", None),
        ("{type: gcp, region: us-west1}", None),
        ("{type: external}", None),
    ],
)
def test_only_a_cluster_on_aws_has_anyone_to_ask(tmp_path, monkeypatch, provider, expected):
    monkeypatch.setenv(CONFIG_VARIABLE, str(file := tmp_path / "cluster.yaml"))
    file.write_text(f"{{cluster_name: c, idle_timeout_minutes: 2, available_node_types: {{}}, provider: {provider}}}")
    assert read_node_types().aws == expected
