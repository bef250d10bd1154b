"""What the head does to its cluster file and to each launch. tests/cloud runs these under Ray's autoscaler."""

import email
import json
import subprocess

import psutil
import pytest
import yaml

from autoscaler.aws import launches, prepare, user_data, watchdog
from autoscaler.aws.set_up_log import SetUpLog
from autoscaler.node_types import CONFIG_VARIABLE, read_node_types

ZONES = {"subnet-1": "a", "subnet-2": "b", "subnet-3": "a"}


def test_each_type_gets_a_pool_in_each_zone_that_it_may_use(tmp_path, monkeypatch, request):
    config = yaml.safe_load((request.config.rootpath / "cluster.yaml").read_text())
    for node in config["available_node_types"].values():
        node["node_config"]["SubnetIds"] = list(ZONES)
    config["available_node_types"]["spot-g5-xlarge"]["node_config"]["Placement"] = {"AvailabilityZone": "b"}
    config["available_node_types"]["spot-g6-xlarge"]["min_workers"] = 1
    (file := tmp_path / "config.yaml").write_text(json.dumps(config))
    monkeypatch.setenv(CONFIG_VARIABLE, str(file))
    monkeypatch.setattr(prepare, "_zones", lambda _: ZONES)
    for _ in range(2):  # Each `ray up` runs it.
        prepare.main()

    found, pools = read_node_types(), json.loads(file.read_text())["available_node_types"]
    assert [(kind.title, kind.zone) for kind in found.types[:3]] == [
        ("spot-g6-xlarge", "a"),
        ("spot-g6-xlarge", "b"),
        ("spot-g5-xlarge", "b"),
    ]
    assert len({kind.label for kind in found.types}) == len(found.types) == 11
    assert found.aws and found.reports_boots and sum(kind.on_demand for kind in found.types) == 6
    assert pools["spot-g6-xlarge.a"]["node_config"]["SubnetIds"] == ["subnet-1", "subnet-3"]
    assert sum(pool.get("min_workers", 0) for pool in pools.values()) == 1


def test_the_timer_goes_beside_the_users_own_user_data():
    own = "#!/bin/sh\necho caf\xe9\n"
    launch = user_data.with_timer({"UserData": own}, "10.0.0.1:6379")
    _, hook, kept = email.message_from_string(launch["UserData"]).walk()
    assert "/dev/tcp/10.0.0.1/6379" in hook.get_payload() and kept.get_payload(decode=True).decode() == own
    assert launch["InstanceInitiatedShutdownBehavior"] == "terminate"


def test_a_set_up_log_ends_with_the_failing_commands_output_and_no_password(tmp_path):
    log = SetUpLog(tmp_path / "log")
    assert log.check_output(["sh", "-c", "echo out; echo earlier >&2"]) == b"out\n"
    with pytest.raises(subprocess.CalledProcessError):
        log.check_call(["sh", "-c", r"printf '\033[31mNo https://me:secret@index/x\r\n'; exit 3"])
    assert log.last_lines() == "    No https://index/x\n    (The command's exit code was 3.)"


def test_the_watchdog_outlasts_a_control_store_that_does_not_answer(tmp_path, monkeypatch):
    def rounds(_):
        if launches.restarted_at(tmp_path):
            raise SystemExit
        if errors:
            raise errors.pop()
        return 7

    errors, monitor = [TimeoutError(), TimeoutError()], psutil.Popen(["sleep", "60"])
    monkeypatch.setattr(watchdog.ray_private, "autoscaler_rounds", rounds)
    launches.folder(tmp_path).mkdir()
    with pytest.raises(SystemExit):
        watchdog.watch("head:6379", tmp_path, monitor, ["true"], timeout=0.01)
    assert monitor.wait() == -9
