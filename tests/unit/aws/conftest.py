import os
import shutil
import sys
from pathlib import Path

import boto3
import pytest
from botocore.client import BaseClient
from moto import mock_aws

from elastic_agent.aws import template
from tests.rig.account import FAKE_SSH, Account, write_file


@pytest.fixture(scope="package")
def session():
    return boto3.Session(region_name="us-east-1")


@pytest.fixture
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


@pytest.fixture
def after_ray_up(account, tmp_path, monkeypatch):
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
