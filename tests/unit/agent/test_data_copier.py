"""The process that copies --data, and the room that earlier copies take."""

import fcntl
import os
import shutil
import subprocess
import sys
import threading

import boto3
import pytest
from botocore.exceptions import ClientError

from elastic_agent.agent import data_copier
from elastic_agent.agent.node_folder import node_folder, remove_abandoned
from elastic_agent.protocol.errors import StorageError, UsageError
from elastic_agent.protocol.spec import JobSpec, Run

KEY = "arn:aws:kms:us-east-1:123456789012:key/0a1b-2c3d"
RUN = Run(spec=JobSpec(name="j", script="j"), storage="", number=1, id="1" * 32)


@pytest.fixture
def order(bucket, tmp_path):
    boto3.Session().client("s3").put_object(Bucket=bucket.split("/")[2], Key="some/prefix/one.bin", Body=b"1")
    return data_copier.CopyOrder(url=bucket, folder=str(tmp_path / "data"), aside=str(tmp_path), timeout=60)


@pytest.mark.parametrize(("ending", "name"), [("/some/prefix/one.bin", "one.bin"), ("", "some/prefix/one.bin")])
def test_a_source_may_be_one_object_or_a_whole_bucket(order, tmp_path, ending, name):
    data_copier.Copier(order.model_copy(update={"url": order.url.removesuffix("/some/prefix") + ending})).copy()
    assert (tmp_path / "data" / name).read_bytes() == b"1"


def test_a_prefix_with_nothing_below_it_is_an_error(order):
    with pytest.raises(UsageError, match="nothing at that URL"):
        data_copier.Copier(order.model_copy(update={"url": order.url[:-1]})).copy()


def test_an_outage_is_waited_out_until_the_storage_timeout(order, proxy, tmp_path):
    proxy.rule = lambda method, path: 409 if path.endswith(".bin") else None
    with pytest.raises(UsageError, match="--storage-timeout"):
        data_copier.Copier(order.model_copy(update={"timeout": 0.1})).copy()
    answers = iter([409, None, 409, None])
    proxy.rule = lambda method, path: next(answers)
    data_copier.Copier(order).copy()
    assert (tmp_path / "data/one.bin").read_bytes() == b"1"


def test_a_refusal_that_names_a_kms_key_gives_the_command_for_that_key():
    text = f"User: arn:aws:sts::1:assumed-role/w is not authorized to perform: kms:Decrypt on resource: {KEY} because"
    error = StorageError()
    error.__cause__ = ClientError({"Error": {"Code": "AccessDenied", "Message": text}}, "GetObject")
    assert f"`elastic-train init --kms-key {KEY}`" in data_copier._refusal(error, "s3://b/p")


def test_the_copier_ends_when_its_agent_dies(order, proxy, tmp_path):
    reading, over = threading.Event(), threading.Event()
    proxy.rule = lambda method, path: (reading.set(), over.wait(), None)[2] if path.endswith(".bin") else None
    command = [sys.executable, "-m", data_copier.__name__, order.to_json()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as copier:
        assert reading.wait(120)
        copier.stdin.close()
        assert copier.wait(20) == 1
    over.set()
    assert not (tmp_path / "data").exists()


def test_only_folders_that_no_agent_holds_are_removed_for_room(tmp_path):
    for name in (f"elastic-train-{'0' * 32}-a/work", "elastic-train-mine-a"):
        (tmp_path / name).mkdir(parents=True)
    with node_folder(RUN, "a", tmp_path) as held:
        remove_abandoned("a", tmp_path)
        assert set(os.listdir(tmp_path)) == {held.name, "elastic-train-mine-a"}


def test_a_folder_whose_deletion_was_cut_short_is_not_used_again_and_is_swept(tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(shutil, "rmtree", lambda *_, **__: None)
        with node_folder(RUN, "a", tmp_path) as first:
            (first / "half").touch()
    with node_folder(RUN, "a", tmp_path) as second:
        assert not any(second.iterdir()) and any(tmp_path.glob("*/half"))
        remove_abandoned("a", tmp_path)
        assert os.listdir(tmp_path) == [second.name]


def test_an_agent_that_waited_for_a_folder_that_was_renamed_holds_the_new_one(tmp_path, monkeypatch):
    def rename_meanwhile(descriptor, operation):
        monkeypatch.undo()
        (folder,) = tmp_path.iterdir()
        folder.rename(tmp_path / "old")
        folder.mkdir()
        fcntl.flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", rename_meanwhile)
    with node_folder(RUN, "a", tmp_path) as held:
        remove_abandoned("a", tmp_path)
        assert held.is_dir()
