"""A bare Debian 12 from debootstrap, which has no CUDA and nothing that the scripts do not install.

It needs root. Each root starts with a copy of your ccache; without one, a test takes a whole build.
"""

import json
import re
from pathlib import Path

import pytest
from roots import ASK, SERVE
from support import DEPLOY, run_tool

from harness.paths import ROOT


@pytest.fixture(scope="module")
def builder(bare, tmp_path_factory):
    """With a clone in /src."""
    root = bare.copy(tmp_path_factory.mktemp("builder"))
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
    image = bare.copy(tmp_path)
    for command in stage("cpu")["RUN"]:
        image.shell(command, "--ro-bind", packages.parents[1], "/src")
    [user] = stage("cpu")["USER"]
    assert image.shell("id -un && ls -A /src && ! command -v g++", user=user) == "kvrelay\n"
    [variable], [volume] = stage("cpu")["ENV"], stage("cpu")["VOLUME"]
    script = f"export {variable}\n{SERVE}{ASK} --session ada"
    assert json.loads(image.shell(script, user=user))["usage"]["remote_tokens"] > 0
    assert image.shell(f"find {volume} -name '*.session'")


def test_the_dev_deb_brings_what_an_outside_project_needs(bare, packages, tmp_path):
    root = bare.copy(tmp_path)
    root.add(packages, "packages")
    root.add(ROOT / "tests/deploy/consumer", "consumer")
    root.shell("""
      apt-get update
      apt-get install -y --no-install-recommends /packages/*.deb cmake g++ make
      cmake -S consumer -B build && cmake --build build
    """)
    assert root.shell(SERVE + 'build/consumer "$target" "Once upon a time"')


def test_the_readmes_tests_pass_from_a_clone(builder):
    assert "100% tests passed" in builder.shell("cd /src && scripts/test")
