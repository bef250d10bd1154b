import contextlib
import os

import pytest

from autoscaler.local import LocalCluster
from tests.rig.ray_stage import RayStage


@pytest.fixture(scope="module")
def head(s3_url):
    with contextlib.closing(LocalCluster(os.environ | {"AWS_ENDPOINT_URL": s3_url})) as cluster:
        cluster.head.wait_until_up()
        yield cluster


@pytest.fixture
def ray_stage(head, tmp_path, bucket):
    stage = RayStage(head, tmp_path, bucket)
    yield stage
    stage.kill_all()
