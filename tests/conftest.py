import contextlib
import os
import uuid
from unittest import mock

import pytest
import torch

from tests.rig.s3 import CREDENTIALS, FaultyProxy, s3_server
from tests.rig.stage import Stage
from tests.rig.webhook import Webhook

with contextlib.suppress(ModuleNotFoundError):  # The GPU tests need no boto3.
    from tests.rig import quick_boto3  # noqa: F401

# The reference runs are tiny, and more threads would only spin against the scripts under test.
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def nothing_leaves_this_machine(tmp_path_factory):
    """No test may find the user's own clusters, credentials or proxy, or ask a cloud's metadata service."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "RAY_", "ELASTIC_TRAIN_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        settings = CREDENTIALS | {
            "HOME": str(tmp_path_factory.mktemp("home")),
            "AWS_EC2_METADATA_DISABLED": "true",
            "ELASTIC_TRAIN_DETECT_CLOUD": "0",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def own_environment():
    """Whatever a test, moto or the product does to the environment ends with the test."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def s3_url(nothing_leaves_this_machine, tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture
def s3_endpoint(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_url)
    return s3_url


@pytest.fixture
def bucket(s3_endpoint):
    import boto3

    name = f"test-{uuid.uuid4().hex[:12]}"
    boto3.Session().client("s3").create_bucket(Bucket=name)
    return f"s3://{name}/some/prefix"


@pytest.fixture
def proxy(bucket, s3_endpoint, monkeypatch):
    with contextlib.closing(FaultyProxy(s3_endpoint)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def webhook():
    with contextlib.closing(Webhook()) as webhook:
        yield webhook


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path)


@pytest.fixture
def s3_stage(tmp_path, bucket):
    return Stage(tmp_path, bucket)
