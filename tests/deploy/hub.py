"""A model hub on loopback that has models/tiny, for those with the token."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.paths import ROOT

MODEL = "kvrelay/tiny"
TOKEN = "hf_a_token_for_the_test"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        file = ROOT / "models/tiny" / self.path.rpartition("/")[2]
        status = 200 if file.is_file() else 404
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status = 401
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_hub(tls=None):
    """`tls` is a server's SSLContext, for HTTPS."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()
