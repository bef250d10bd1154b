"""A webhook on loopback that records its posts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "T0/B0/sEcReTpAtH"


class Webhook:
    """Set `answer()` to return each post's HTTP status. It may block."""

    def __init__(self):
        self.posts, self.answer = [], lambda: 200
        webhook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert (self.path, self.headers["Content-Type"]) == (f"/{SECRET}", "application/json")
                webhook.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response_only(webhook.answer())
                self.send_header("Location", webhook.url)
                self.end_headers()

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/{SECRET}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def texts(self):
        return [post["text"] for post in self.posts]

    def close(self):
        self._server.shutdown()
        self._server.server_close()
