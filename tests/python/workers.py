"""Real worker processes, on free ports."""

import contextlib
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / "build/bin"
TINY = ROOT / "models/tiny"

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


@contextlib.contextmanager
def worker(role, *flags, model=TINY):
    """Gives its gRPC address."""
    command = [
        BIN / f"kvrelay-{role}",
        "--model",
        model,
        "--listen",
        "127.0.0.1:0",
        "--threads",
        "1",
    ]
    command += ["--log-level", "warning", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"grpc=(\S+)", process.stdout.readline())[1]
        finally:
            process.terminate()


def user(text):
    return [{"role": "user", "content": text}]


def ids(count, first=10):
    return [first + i % 900 for i in range(count)]
