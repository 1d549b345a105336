"""A bare Debian 12 from debootstrap, which has no CUDA and nothing that the scripts do not install.

It needs root. Each root starts with a copy of your ccache; without one, a test takes a whole build.
"""

import json
import os
import re
from pathlib import Path

import pytest
from support import DEPLOY, need, only, run_tool

from harness.paths import ROOT

# How this machine reaches its package mirrors.
HOST_FILES = ["/etc/hosts", "/etc/resolv.conf", "/etc/pip.conf"]
HOST_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
HOUR = 3600

SERVE = """
coproc up { exec kvrelay up --model /usr/share/kvrelay/models/tiny --listen 127.0.0.1:0; }
read -r _ _ grpc _ <&"${up[0]}"
"""
ASK = 'kvrelay generate --target "${grpc#*=}" --prompt "Once upon a time" --max-tokens 8 --json'


class Root:
    def __init__(self, bare, folder):
        self.folder = folder / "root"
        run_tool("cp", "-a", bare, self.folder)

    def add(self, source, path):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        run_tool("cp", "-a", source, self.folder / path)

    def shell(self, script, *mounts, user="0:0"):
        """Its mounts and its processes end with it."""
        line = ["bwrap", "--bind", self.folder, "/", "--proc", "/proc", "--dev", "/dev", *mounts]
        line += ["--ro-bind", "/sys", "/sys", "--ro-bind", HOST_AUTHORITIES, "/run/authorities"]
        for file in HOST_FILES:
            line += ["--ro-bind-try", file, file]
        line += ["--unshare-pid", "--die-with-parent", "--chdir", "/"]
        uid, gid = user.split(":")
        line += ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
        passed_on = re.compile(r"HF_HUB_\w+_TIMEOUT|\w+_proxy|(CMAKE_BUILD|CTEST)_PARALLEL_LEVEL")
        variables = {name: value for name, value in os.environ.items() if passed_on.fullmatch(name)}
        variables |= dict.fromkeys(["PIP_CERT", "SSL_CERT_FILE"], "/run/authorities")
        variables |= {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "LANG": "C.UTF-8"}
        return run_tool(*line, "bash", "-ec", script, env=only(variables), timeout=HOUR)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    need("bwrap", "debootstrap")
    if os.geteuid() != 0:
        pytest.skip("debootstrap needs root")
    folder = tmp_path_factory.mktemp("debian") / "bare"
    run_tool("debootstrap", "--variant=minbase", "bookworm", folder, timeout=HOUR)
    return folder


@pytest.fixture(scope="module")
def builder(bare, tmp_path_factory):
    """With a clone in /src."""
    root = Root(bare, tmp_path_factory.mktemp("builder"))
    run_tool("git", "clone", "--quiet", ROOT, root.folder / "src")
    if (cache := Path(run_tool("ccache", "--get-config", "cache_dir").strip())).exists():
        root.add(cache, "root/.cache/ccache")
    return root


@pytest.fixture(scope="module")
def packages(builder):
    """Made by the commands of the Dockerfile's stage `cpu-build`."""
    for command in stage("cpu-build")["RUN"]:
        builder.shell(command)
    return builder.folder / "src/build/packages"


def stage(name):
    """The arguments of a Dockerfile stage's instructions, without their mounts."""
    text = (DEPLOY / "Dockerfile").read_text().partition(f" AS {name}\n")[2].partition("\nFROM")[0]
    instructions = {}
    for keyword, argument in re.findall(r"^([A-Z]+) (?:--mount\S+ )?(.*)", text, re.MULTILINE):
        instructions.setdefault(keyword, []).append(argument)
    return instructions


def test_the_readmes_demo_works_from_a_clone(builder):
    output = builder.shell("cd /src && scripts/demo")
    assert "[3]" in output
    assert builder.shell("/src/build/bin/kvrelay --version").endswith("back ends: cpu)\n")


def test_the_images_commands_install_the_deb_alone_and_its_user_serves(bare, packages, tmp_path):
    image = Root(bare, tmp_path)
    for command in stage("cpu")["RUN"]:
        image.shell(command, "--ro-bind", packages.parents[1], "/src")
    [user] = stage("cpu")["USER"]
    assert image.shell("id -un && ls -A /src && ! command -v g++", user=user) == "kvrelay\n"
    [variable], [volume] = stage("cpu")["ENV"], stage("cpu")["VOLUME"]
    script = f"export {variable}\n{SERVE}{ASK} --session ada"
    assert json.loads(image.shell(script, user=user))["usage"]["remote_tokens"] > 0
    assert image.shell(f"find {volume} -name '*.session'")


def test_the_dev_deb_brings_what_an_outside_project_needs(bare, packages, tmp_path):
    root = Root(bare, tmp_path)
    root.add(packages, "packages")
    root.add(ROOT / "tests/deploy/consumer", "consumer")
    root.shell("""
      apt-get update
      apt-get install -y --no-install-recommends /packages/*.deb cmake g++ make
      cmake -S consumer -B build && cmake --build build
    """)
    assert root.shell(SERVE + 'build/consumer "${grpc#*=}" "Once upon a time"')


def test_the_readmes_tests_pass_from_a_clone(builder):
    assert "100% tests passed" in builder.shell("cd /src && scripts/test")
