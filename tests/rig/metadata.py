"""A stand-in for one instance's EC2 metadata service, which like the real one insists on IMDSv2 tokens."""

import json
import secrets
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "/latest/api/token"
INTERRUPTION = "/latest/meta-data/spot/instance-action"
REBALANCE = "/latest/meta-data/events/recommendations/rebalance"


class MetadataMock:
    """Serves `items` (path to text) until closed, and logs (method, path) in `requests`."""

    def __init__(self, host="127.0.0.1", port=0):
        self.items = {"/latest/meta-data/instance-life-cycle": "spot"}
        self.requests = []
        self._tokens = {}
        self._fault = None
        self._closed = threading.Event()
        self._server = ThreadingHTTPServer((host, port), _Handler)
        self._server.mock = self
        self.url = f"http://{host}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def interrupt(self, seconds=120):
        """Gives notice and returns the deadline, which EC2 states in whole seconds."""
        deadline = round(time.time() + seconds)
        self.items[INTERRUPTION] = json.dumps({"action": "terminate", "time": _stamp(deadline)})
        return deadline

    def rebalance(self):
        self.items[REBALANCE] = json.dumps({"noticeTime": _stamp(time.time())})

    def expire_tokens(self):
        self._tokens.clear()

    def fail(self, status=500, body="", path=None, delay=0):
        """Until `recover`, answers every request, or those for `path`, with `status` after `delay` seconds."""
        self._fault = (status, body, path, delay)

    def junk(self, body="<html>junk</html>", path=None):
        self.fail(200, body, path)

    def hang(self, path=None):
        self.fail(path=path, delay=60)

    def recover(self):
        self._fault = None

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def answer(self, method, path, headers):
        if fault := self._fault:
            status, body, only, delay = fault
            if only in (None, path):
                self._closed.wait(delay)
                return status, body
        return self.serve(method, path, headers)

    def serve(self, method, path, headers):
        """Returns the status and body of a healthy service. Override it to play another cloud."""
        if (method, path) == ("PUT", TOKEN):
            life = headers.get("X-aws-ec2-metadata-token-ttl-seconds", "")
            if "X-Forwarded-For" in headers:
                return 403, ""
            if not life.isdigit() or not 1 <= int(life) <= 21600:
                return 400, ""
            token = secrets.token_urlsafe()
            self._tokens[token] = time.monotonic() + int(life)
            return 200, token
        if method != "GET":
            return 405, ""
        if self._tokens.get(headers.get("X-aws-ec2-metadata-token"), 0) < time.monotonic():
            return 401, ""
        return (200, self.items[path]) if path in self.items else (404, "")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.mock.requests.append((self.command, self.path))
        status, text = self.server.mock.answer(self.command, self.path, self.headers)
        body = text.encode()
        with suppress(ConnectionError):  # The client may have given up waiting.
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_PUT = do_POST = do_GET

    def log_message(self, *_):
        pass


def _stamp(when):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(when))
