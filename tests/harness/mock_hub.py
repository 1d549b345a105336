"""A model hub on loopback that has the tiny model, and `kvrelay pull` from it."""

import hashlib
import os
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.paths import BIN, TINY
from harness.processes import run

MODEL = "org/tiny"


@dataclass
class Request:
    method: str
    name: str
    headers: dict


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    midway: object = None  # called between the two halves of the body


def _is_hub_setting(name):
    return name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy")


def hub_environment(port, home):
    """Variables that point a program at a hub on loopback, and unset the user's own settings."""
    unset = dict.fromkeys(filter(_is_hub_setting, os.environ))
    return unset | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": home}


class Hub:
    """Tests change `files` and `commit`. `tamper(request, reply)` may return another reply."""

    def __init__(self, home):
        self.files = {file.name: file.read_bytes() for file in TINY.iterdir()}
        self.commit = "c" * 40
        self.tamper = lambda request, reply: None
        self.requests = []
        self.home = home
        self.repo = home / "hub/models--org--tiny"
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    @property
    def snapshot(self):
        return self.repo / "snapshots" / self.commit

    def environment(self, **more):
        return hub_environment(self._server.server_port, self.home) | more

    def pull(self, model=MODEL, **variables):
        return run(BIN / "kvrelay", "pull", model, env=self.environment(**variables))

    def downloads(self):
        return [request.name for request in self.requests if request.method == "GET"]

    def answer(self, request):
        self.requests.append(request)
        reply = Reply(404, {"X-Error-Code": "EntryNotFound"})
        if request.name in self.files:
            body = self.files[request.name]
            offset = int(request.headers.get("Range", "bytes=0-")[6:-1])
            headers = {"ETag": f'"{self._etag(request.name)}"'}
            reply = Reply(206 if offset else 200, headers, body[offset:])
        reply.headers |= {"X-Repo-Commit": self.commit, "Content-Length": len(reply.body)}
        return self.tamper(request, reply) or reply

    def _etag(self, name):
        """A large file's SHA-256, and a small one's Git object id, as on the real hub."""
        body = self.files[name]
        if name.endswith(".safetensors"):
            return hashlib.sha256(body).hexdigest()
        digest = hashlib.sha1 if len(self.commit) == 40 else hashlib.sha256
        return digest(b"blob %d\0%s" % (len(body), body)).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.split("/", 5)[-1]
        reply = self.server.hub.answer(Request(self.command, name, dict(self.headers)))
        self.send_response(reply.status)
        for header, value in reply.headers.items():
            self.send_header(header, value)
        self.end_headers()
        return reply

    def do_GET(self):
        reply = self.do_HEAD()
        half = len(reply.body) // 2
        self.wfile.write(reply.body[:half])
        if reply.midway:
            reply.midway()
        self.wfile.write(reply.body[half:])

    def log_message(self, *_):
        pass
