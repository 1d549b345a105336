"""What is installed works away from the checkout."""

import json
import re
import sys

import pytest
import tomllib
import yaml
from support import CHART, DEPLOY, run_tool

from harness.paths import ROOT
from harness.processes import Process

PROMPT = "Once upon a time"
PYTHON_USER = """
import sys, kvrelay
print(kvrelay.Client(sys.argv[1]).generate(sys.argv[2], temperature=0, max_tokens=12).text, end="")
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after the install, as nothing may depend on where it is."""
    folder = tmp_path_factory.mktemp("install")
    run_tool("cmake", "--install", ROOT / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "second")


@pytest.fixture(scope="module")
def target(prefix):
    model = prefix / "share/kvrelay/models/tiny"
    flags = ["--model", model, "--listen=127.0.0.1:0", "--threads=1", "--state-dir=off"]
    with Process(prefix / "bin/kvrelay", "up", *flags, cwd=prefix) as process:
        yield re.search(r"grpc=(\S+)", process.await_output("\n"))[1]


@pytest.fixture(scope="module")
def answer(prefix, target):
    flags = ["--target", target, "--prompt", PROMPT, "--temperature=0", "--max-tokens=12", "--json"]
    reply = json.loads(run_tool(prefix / "bin/kvrelay", "generate", *flags))
    assert reply["usage"]["remote_tokens"] > 0
    assert reply["choices"][0]["text"]
    return reply["choices"][0]["text"]


def test_every_part_names_the_same_release_and_the_programs_their_commit(prefix):
    release = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    project = tomllib.loads((ROOT / "client/python/pyproject.toml").read_text())["project"]
    assert project["version"] == release
    assert f"image: kvrelay:{release}\n" in (DEPLOY / "compose.yaml").read_text()
    assert f"tag: {release}-cuda\n" in (DEPLOY / "helm/values-gpu.yaml").read_text()

    commit = run_tool("git", "rev-parse", "--short=12", "HEAD", cwd=ROOT).strip()
    line = rf"kvrelay {release} \(commit {commit}(-dirty)?; back ends: cpu( cuda( nccl)?)?\)\n"
    for suffix in "", "-prefill", "-decode", "-load", "-bench":
        assert re.fullmatch(line, run_tool(prefix / f"bin/kvrelay{suffix}", "--version"))


def test_the_installed_protos_compile(prefix, tmp_path):
    folder = prefix / "share/kvrelay/proto"
    run_tool("protoc", "-I", folder, "-o", tmp_path / "set", folder / "kvrelay/v1/session.proto")


def test_an_outside_project_builds_against_the_client_library(prefix, target, answer, tmp_path):
    # The program calls two methods, but all of them must link.
    symbols = run_tool("nm", "--defined-only", *prefix.glob("lib*/libkvrelay_client.a"))
    methods = re.findall(r" T (_ZNK?7kvrelay6Client\w+)", symbols)
    assert len(methods) > 20
    flags = " ".join(f"-Wl,--undefined={method}" for method in methods)
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_EXE_LINKER_FLAGS_RELEASE={flags}"]
    source = ROOT / "tests/deploy/consumer"
    run_tool(
        "cmake", "-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-S", source, "-B", tmp_path, *options
    )
    run_tool("cmake", "--build", tmp_path)
    assert run_tool(tmp_path / "consumer", target, PROMPT) == answer


def test_the_client_library_holds_no_model_engine_or_server(prefix):
    symbols = run_tool("nm", "-C", "--defined-only", *prefix.glob("lib*/libkvrelay_client.a"))
    assert "kvrelay::Client::" in symbols
    assert not re.findall(r"kvrelay::(?:Decoder|Engine|Tokenizer|CallGate)::|LoadModel", symbols)


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("kvrelay gen", "generate"),
        ("kvrelay-decode --state-d", "--state-dir"),
        ("kvrelay-prefill --lis", "--listen"),
    ],
)
def test_the_installed_completion_scripts_complete(prefix, line, word):
    program = line.split()[0]
    # `complete -p` prints the registration, whose fifth word is the command that bash would run.
    script = f"""
      source "$0/share/bash-completion/completions/{program}"
      eval "words=($(complete -p {program}))"
      PATH=$0/bin COMP_LINE="{line}" ${{words[4]}}
    """
    assert run_tool("bash", "-ec", script, prefix).split() == [word]


def wheel():
    run_tool(ROOT / "scripts/package", "wheel")
    [file] = ROOT.glob("build/packages/*-any.whl")
    return file


def git_url():
    return f"git+{ROOT.as_uri()}#subdirectory=client/python"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_pip_installs_a_python_client_that_works(source, target, answer, tmp_path):
    run_tool(sys.executable, "-m", "venv", tmp_path)
    run_tool(tmp_path / "bin/pip", "install", "--no-compile", source(), cwd=tmp_path)
    assert (
        run_tool(tmp_path / "bin/python", "-c", PYTHON_USER, target, PROMPT, cwd=tmp_path) == answer
    )
