"""Running kvrelay's programs as a user does."""

import contextlib
import json
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / "build/bin"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def pull(model):
    """The model's folder. Skips the test if the hub does not serve it."""
    result = subprocess.run([BIN / "kvrelay", "pull", model], capture_output=True, text=True)
    if result.returncode != 0:
        pytest.skip(f"the hub does not serve {model}: {result.stderr.strip()}")
    return result.stdout.strip()


@contextlib.contextmanager
def up(model, *flags):
    """Runs a prefill and a decode worker, and gives the decode worker's address and URL."""
    command = [BIN / "kvrelay", "up", "--model", model, "--listen", "127.0.0.1:0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            grpc, http = re.search(r"grpc=(\S+) http=(\S+)", process.stdout.readline()).groups()
            yield grpc, f"http://{http}"
        finally:
            process.terminate()


@contextlib.contextmanager
def pair(model, *flags):
    with up(model, *flags) as (target, _):
        yield target


def ask(target, command, *arguments, stdin=""):
    line = [BIN / "kvrelay", command, "--target", target, "--json", *map(str, arguments)]
    return json.loads(subprocess.check_output(line, input=stdin.encode(), timeout=300))
