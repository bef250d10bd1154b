import json
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from autoscaler.notices import NodeWatcher, Notice, endpoint, watcher
from autoscaler.notices.detect import find_endpoint
from tests.rig.metadata import INTERRUPTION, REBALANCE, TOKEN, MetadataMock

EC2 = "AWS_EC2_METADATA_SERVICE_ENDPOINT"


class GcpMock(MetadataMock):
    preempted = "FALSE"

    def serve(self, method, path, headers):
        right = path == "/computeMetadata/v1/instance/preempted" and headers["Metadata-Flavor"] == "Google"
        return (200, self.preempted) if right else (403, "")


class AzureMock(MetadataMock):
    events = ()

    def serve(self, method, path, headers):
        if headers["Metadata"] != "true":
            return 400, ""
        return 200, "pool_1" if "/compute/name?" in path else json.dumps({"Events": self.events})


def watch(node="node", **env):
    """Detection is off, so a watcher can reach nothing but the mock that it is given."""
    return NodeWatcher(node, env | {"ELASTIC_TRAIN_DETECT_CLOUD": "0"})


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def later(monkeypatch):
    """Polls after moving the watchers' clock on."""
    now = [1000.0]
    monkeypatch.setattr(watcher, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def later(one, seconds=1):
        now[0] += seconds
        return one.poll()

    return later


@pytest.fixture
def ec2():
    with closing(MetadataMock()) as mock:
        yield mock


def test_a_notice_is_seen_after_an_expired_token_errors_and_junk(ec2, later):
    one = watch(**{EC2: ec2.url + "/"})
    assert later(one) == later(one) == Notice()
    ec2.expire_tokens()
    assert later(one) == Notice()
    assert ec2.requests.count(("PUT", TOKEN)) == 2
    ec2.fail(500)
    assert later(one) == later(one) == Notice()
    assert "HTTP 500" in later(one).blind
    for junk in ("<html>\n</html>", "", "{}", "[]", "null", '{"action": "terminate", "time": "soon"}'):
        for path in (None, INTERRUPTION, REBALANCE):
            ec2.junk(junk, path)
            seen = later(one)
            assert seen.blind and seen == Notice(blind=seen.blind)
    ec2.recover()
    assert later(one) == Notice()
    deadline = ec2.interrupt(120)
    assert later(one) == Notice(deadline, "EC2")
    ec2.items.clear()
    assert later(one, 60) == later(watch(**{EC2: ec2.url})) == Notice(deadline, "EC2")


def test_a_rebalance_recommendation_has_no_deadline_and_hides_no_notice(ec2, later):
    one = watch(**{EC2: ec2.url})
    ec2.rebalance()
    assert later(one) == Notice(None, "EC2", rebalance=True)
    ec2.fail(path=REBALANCE)
    deadline = ec2.interrupt(120)
    assert later(one) == Notice(deadline, "EC2", rebalance=True)


def test_a_silent_service_blinds_the_watcher_but_does_not_hold_it(ec2, later, monkeypatch):
    monkeypatch.setattr(endpoint, "_TIMEOUT", 0.1)
    one = watch(**{EC2: ec2.url})
    ec2.hang()
    assert later(one) == later(one) == Notice()
    assert "timed out" in later(one).blind


def test_proxies_are_bypassed(ec2, monkeypatch):
    with closing(MetadataMock()) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        deadline = ec2.interrupt(120)
        assert watch(**{EC2: ec2.url}).poll().deadline == deadline
        assert not proxy.requests


def test_gcp(later):
    with closing(GcpMock()) as gcp:
        one = watch(GCE_METADATA_HOST=gcp.url.removeprefix("http://"))
        assert later(one) == Notice()
        gcp.preempted = "perhaps"
        assert [later(one) for _ in range(3)][-1].blind
        gcp.preempted = "TRUE"
        seen = later(one)
        assert seen == Notice(pytest.approx(time.time() + 30, abs=5), "GCP")
        assert later(one) == seen


@pytest.mark.parametrize("started", [False, True])
def test_azure_heeds_only_the_end_of_its_own_vm(later, started):
    deadline = int(time.time()) + (0 if started else 30)
    start = "" if started else formatdate(deadline, usegmt=True)
    with closing(AzureMock()) as azure:
        one = watch(ELASTIC_TRAIN_AZURE_METADATA_ENDPOINT=azure.url)
        azure.events = [
            {"EventType": "Preempt", "Resources": ["pool_10"], "NotBefore": start},
            {"EventType": "Freeze", "Resources": ["pool_1"], "NotBefore": start},
        ]
        assert later(one) == Notice()
        azure.events.append({"EventType": "Preempt", "Resources": ["pool_1"], "NotBefore": start})
        assert later(one) == Notice(pytest.approx(deadline, abs=5), "Azure")
        assert {method for method, _ in azure.requests} == {"GET"}


def test_the_notice_file_is_the_only_source(ec2, tmp_path):
    path = tmp_path / "notice"
    one = watch(ELASTIC_TRAIN_NOTICE_FILE=str(path), **{EC2: ec2.url})
    assert one.poll() == Notice()
    for junk in ('{"dead', '{"deadline": NaN}', '{"deadline": true}'):
        path.write_text(junk)
        assert one.poll().deadline is None
    path.write_text('{"deadline": 12.5}')
    assert one.poll() == Notice(12.5, "the embedded cluster")
    path.unlink()
    assert one.poll().deadline == 12.5
    assert not ec2.requests


def test_with_no_source_nothing_is_touched(tmp_path):
    assert watch().poll() == Notice()
    assert not list(tmp_path.iterdir())


def test_a_node_asks_once_a_second_however_many_agents_it_has(ec2, later):
    agents = [watch(**{EC2: ec2.url}) for _ in range(4)]
    for _ in range(3):
        for one in agents * 4:
            assert later(one, 1 / 16) == Notice()
    assert ec2.requests.count(("GET", INTERRUPTION)) == 3
    deadline = ec2.interrupt(120)
    assert {later(one).deadline for one in agents} == {deadline}
    assert ec2.requests.count(("GET", INTERRUPTION)) == 4
    ec2.items.clear()
    assert watch("another node", **{EC2: ec2.url}).poll() == Notice()


def test_a_stuck_holder_is_reported_and_a_dead_one_replaced(ec2, later, tmp_path):
    holds = (
        f"import sys, tempfile; tempfile.tempdir = {str(tmp_path)!r}\n"
        "from autoscaler.notices.board import Board\n"
        "with Board('node').try_lock() as ours: print(ours, flush=True); sys.stdin.read()"
    )
    one = watch(**{EC2: ec2.url})
    deadline = ec2.interrupt(120)
    with subprocess.Popen([sys.executable, "-c", holds], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"True\n"
        assert later(one) == Notice()
        assert "stuck" in later(one, 10).blind
        assert not ec2.requests
        holder.kill()
    assert later(one) == Notice(deadline, "EC2")


def test_a_folder_that_others_can_write_is_not_used(ec2, later, tmp_path):
    one = watch(**{EC2: ec2.url})
    later(one)
    [folder] = tmp_path.iterdir()
    folder.chmod(0o777)
    before = {path: path.read_text() for path in folder.iterdir()}
    deadline = ec2.interrupt(120)
    assert later(one).deadline == deadline
    assert {path: path.read_text() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("file", "text", "cloud"),
    [
        ("sys_vendor", "Amazon EC2", "EC2"),
        ("bios_version", "4.11.amazon", "EC2"),
        ("product_name", "Google Compute Engine", "GCP"),
        ("chassis_asset_tag", "7783-7084-3265-9085-8269-3286-77", "Azure"),
        ("sys_vendor", "Microsoft Corporation", None),
    ],
)
def test_detection(tmp_path, file, text, cloud):
    (tmp_path / file).write_text(text + "\n")
    found = cloud and (cloud, "http://169.254.169.254")
    assert find_endpoint({}, tmp_path) == found
    assert find_endpoint({"ELASTIC_TRAIN_DETECT_CLOUD": "0"}, tmp_path) is None
    disabled = {"AWS_EC2_METADATA_DISABLED": "true"}
    assert find_endpoint(disabled, tmp_path) == (None if cloud == "EC2" else found)
    assert find_endpoint(disabled | {EC2: "http://127.0.0.1:1"}, tmp_path) == ("EC2", "http://127.0.0.1:1")
