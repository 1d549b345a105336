"""What the tests of the chart and the packages need beyond tests/harness."""

import contextlib
import os
import shutil
import socket
import urllib.request
from pathlib import Path

import pytest
import yaml

from harness.paths import ROOT
from harness.processes import eventually, output_of

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/kvrelay"
# Where the scripts put the tools that they install.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvrelay"


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not on the path; tests/deploy/run says where to get it")


def run_tool(*command, timeout=300, **options):
    """Like `output_of`, with time for tools that install or build something."""
    return output_of(*command, timeout=timeout, **options)


def only(variables):
    """The `env` of a Process that gets these variables and no others."""
    return dict.fromkeys([*os.environ, "CUDA_VISIBLE_DEVICES", "XDG_STATE_HOME"]) | variables


def wait_for(what, attempt, seconds=120):
    """Like `eventually`, but a failed connection means "not yet"."""

    def result():
        with contextlib.suppress(OSError):
            return attempt()

    return eventually(result, seconds, period=0.25, what=what)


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
    text = run_tool("helm", "template", "kvrelay", CHART, "--namespace=llm", *flags)
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def selects(selector, labels):
    return selector.items() <= labels.items()
