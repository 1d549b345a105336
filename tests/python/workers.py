"""Real worker processes, on free ports."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / "build/bin"
TINY = ROOT / "models/tiny"

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


@dataclass
class Started:
    process: subprocess.Popen
    grpc: str
    url: str


@contextlib.contextmanager
def started(role, *flags, model=TINY, log=None):
    command = [BIN / f"kvrelay-{role}", "--model", model, "--listen", "127.0.0.1:0"]
    command += ["--threads", "1", "--log-level", "warning", *flags]
    with (
        tempfile.TemporaryDirectory() as state_home,
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, "XDG_STATE_HOME": state_home},
        ) as process,
    ):
        try:
            grpc, http = re.search(r"grpc=(\S+) http=(\S+)", process.stdout.readline()).groups()
            yield Started(process, grpc, f"http://{http}")
        finally:
            process.terminate()


@contextlib.contextmanager
def worker(role, *flags, model=TINY):
    """Gives its gRPC address."""
    with started(role, *flags, model=model) as running:
        yield running.grpc


def http(url, body=None, headers=None):
    """The status and the text of the answer. A body that is not bytes goes as JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, data, headers or {}), timeout=60) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def user(text):
    return [{"role": "user", "content": text}]


def ids(count, first=10):
    return [first + i % 900 for i in range(count)]
