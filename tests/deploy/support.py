"""Running programs, and waiting for them."""

import contextlib
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest
import yaml

from harness.paths import ROOT

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/kvrelay"


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not on the path; tests/deploy/run says where to get it")


def run(*command, timeout=300, **options):
    """Its standard output. It must succeed."""
    command = [str(word) for word in command]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
    return result.stdout


@contextlib.contextmanager
def running(*command, log):
    command = [str(word) for word in command]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(what, attempt, seconds=120):
    """The first true result of `attempt`, to which a failed connection means "not yet"."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if result := attempt():
                return result
        time.sleep(0.25)
    raise AssertionError(f"waited {seconds} s for {what}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fetch(request, timeout=30, tls=None):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    with urllib.request.build_opener(*handlers).open(request, timeout=timeout) as answer:
        return answer.read().decode()


def values_files(*names):
    return [f"--values={DEPLOY}/helm/values-{name}.yaml" for name in names]


def render(*flags):
    """The objects of a release "kvrelay" in the namespace "llm", by kind and name."""
    need("helm")
    text = run("helm", "template", "kvrelay", CHART, "--namespace=llm", *flags)
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def selects(selector, labels):
    return selector.items() <= labels.items()
