"""The code against a current gRPC and protobuf, whose API has moved on from Debian's."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from harness.calls import ids
from harness.paths import ROOT
from harness.processes import output_of

PROGRAMS = ["kvrelay", "kvrelay-decode", "kvrelay-prefill", "kvrelay-load"]


@pytest.fixture
def prefix():
    """conda-forge's gRPC, which is installed on first use."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "kvrelay/grpc-env"
    if not (folder / "include/grpcpp").exists():
        if not shutil.which("micromamba"):
            pytest.skip("micromamba is not installed")
        create = ["micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge"]
        output_of(*create, "libgrpc>=1.63", timeout=1800)
    return folder


def build(prefix, folder):
    """Builds the programs against the libraries in `prefix`, and returns their folder."""
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DKVRELAY_TESTS=OFF", "-DKVRELAY_CUDA=OFF"]
    # conda-forge's Abseil is built with NDEBUG, and its libraries need their own libstdc++.
    options += ["-DCMAKE_BUILD_TYPE=None", "-DCMAKE_CXX_FLAGS=-DNDEBUG"]
    options += [f"-DCMAKE_EXE_LINKER_FLAGS=-L{prefix}/lib -Wl,-rpath,{prefix}/lib"]
    output_of("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options, timeout=600)
    jobs = len(os.sched_getaffinity(0))
    output_of("cmake", "--build", folder, f"-j{jobs}", "-t", *PROGRAMS, timeout=3600)
    return folder / "bin"


def test_the_programs_build_and_serve_with_a_current_grpc(prefix, tmp_path, fleet):
    version = (prefix / "include/grpcpp/version_info.h").read_text()
    assert int(re.search(r"VERSION_MINOR (\d+)", version)[1]) >= 63
    programs = build(prefix, tmp_path)
    assert f"{prefix}/lib/libgrpc++" in output_of("ldd", programs / "kvrelay-decode")

    prefill = fleet.prefill(program=programs / "kvrelay-prefill")
    decode = fleet.decode(program=programs / "kvrelay-decode", prefill=[prefill])

    def generate(*flags):
        flags += ("--target", decode.grpc, "--temperature", 0, "--max-tokens", 4, "--ignore-eos")
        return json.loads(output_of(programs / "kvrelay", "generate", "--json", *flags))

    prompt = ("--token-ids", ",".join(map(str, ids(40))))
    reply = generate(*prompt)
    assert (reply["usage"]["remote_tokens"], reply["usage"]["completion_tokens"]) == (39, 4)
    assert generate(*prompt, "--session", "ada")["choices"] == reply["choices"]
    assert fleet.client(decode).find_session("ada").info().tokens == 44
