"""An S3 server on loopback, and a proxy in front of it that misbehaves on demand."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from autoscaler import subreaper
from tests.rig.story import wait_for

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing-secret"}
CODES = {
    400: "ExpiredToken",
    403: "AccessDenied",
    409: "ConditionalRequestConflict",
    501: "NotImplemented",
    503: "SlowDown",
}


@contextlib.contextmanager
def s3_server(folder):
    """Runs an S3 server and yields its URL. The server is MinIO if that is installed, and moto otherwise."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if shutil.which("minio"):
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    settings = {
        "MINIO_ROOT_USER": CREDENTIALS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
        **dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"),
    }
    server = subprocess.Popen(
        subreaper.wrapped(command), env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )

    def answers():
        with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as client:
            client.request("GET", "/")
            return client.getresponse().status < 500

    try:
        wait_for(answers, "the S3 server")
        yield f"http://127.0.0.1:{port}"
    finally:
        subreaper.kill_tree(server.pid)
        server.wait()


class FaultyProxy:
    """A proxy for S3 that injects faults.

    Set `rule(method, path)` to return an HTTP status to answer with, or None to pass the request on. The rule may
    block. Requests that are signed with `expired_key` are refused.
    """

    def __init__(self, upstream, host="127.0.0.1"):
        self.expired_key = None
        self.shard_bytes_read, counting = 0, threading.Lock()
        self.rule = lambda method, path: None
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def forward(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                expired = f"Credential={proxy.expired_key}/" in self.headers.get("Authorization", "")
                if status := 400 if expired else proxy.rule(self.command, self.path):
                    data = b"" if status == 200 else f"<Error><Code>{CODES[status]}</Code></Error>".encode()
                    return self.reply(status, [("Content-Length", str(len(data)))], data)
                with contextlib.closing(http.client.HTTPConnection(upstream.removeprefix("http://"))) as server:
                    headers = {name: value for name, value in self.headers.items() if name != "Expect"}
                    server.request(self.command, self.path, body, headers)
                    response = server.getresponse()
                    data, headers = response.read(), dict(response.getheaders())
                    if headers.pop("Transfer-Encoding", None):
                        headers["Content-Length"] = str(len(data))
                    with counting:
                        proxy.shard_bytes_read += len(data) if self.path.endswith(".distcp") else 0
                    self.reply(response.status, headers.items(), data)

            def reply(self, status, headers, data):
                self.send_response_only(status)
                for name, value in headers:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

        self._server = ThreadingHTTPServer((host, 0), Handler)
        self._server.handle_error = lambda *_: None  # Clients are killed in mid-request.
        self.url = f"http://{host}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
