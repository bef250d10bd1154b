"""Runs the MinIO server that both the hosts and the user reach as S3."""

import contextlib
import os
import subprocess
import urllib.request

from tests.cloud.network import GATEWAY
from tests.rig.s3 import CREDENTIALS
from tests.rig.story import wait_for

URL = f"http://{GATEWAY}:9000"


@contextlib.contextmanager
def server(folder):
    settings = {
        "MINIO_ROOT_USER": CREDENTIALS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
        **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"),
    }
    command = ["minio", "server", "--quiet", "--address", URL.removeprefix("http://"), folder]
    with subprocess.Popen(command, env=os.environ | settings) as process:
        try:
            wait_for(_is_ready, "MinIO", 30)
            yield
        finally:
            process.kill()


def _is_ready():
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{URL}/minio/health/cluster"):
        return True
