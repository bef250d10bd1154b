import contextlib
import os
import sys
from pathlib import Path

import pytest

from tests.cloud import minio, network
from tests.cloud.cloud import AWS_SETTINGS, Cloud


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """Provides an empty AWS account, and moves the test to an empty folder with that account's keys set."""
    network.make_bridge()
    own = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(tmp_path),  # Ray caches the subnets and keys that it found there.
        # Ray shares SSH connections by this name and the address, which another test's network may have too.
        "LOGNAME": str(tmp_path),
    }
    for name, value in (AWS_SETTINGS | own).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    with minio.server(tmp_path / "s3"), contextlib.closing(Cloud(tmp_path, monkeypatch)) as cloud:
        yield cloud
