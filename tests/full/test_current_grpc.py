"""The code against a current gRPC and protobuf, whose API has moved on from Debian's."""

import json
import os
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.paths import ROOT

# These subclass gRPC's types, reach below its generated stubs, or use protobuf's reflection.
SOURCES = [
    "bench/load/grpc_target.cc",
    "client/command/json_output.cc",
    "common/net/grpc_setup.cc",
    "common/net/peer_set.cc",
    "common/server/server_call.cc",
    "common/transfer/grpc_transport.cc",
    "common/transfer/receiver.cc",
    "decode_service/grpc/session_service.cc",
]


@pytest.fixture
def prefix():
    """conda-forge's gRPC, which is installed on first use."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "kvrelay/grpc-env"
    if not (folder / "include/grpcpp").exists():
        if not shutil.which("micromamba"):
            pytest.skip("micromamba is not installed")
        create = ["micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge"]
        subprocess.run([*create, "libgrpc>=1.63"], check=True)
    return folder


def test_the_code_compiles_against_a_current_grpc(prefix, tmp_path):
    version = (prefix / "include/grpcpp/version_info.h").read_text()
    assert int(re.search(r"VERSION_MINOR (\d+)", version)[1]) >= 63
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DKVRELAY_TESTS=OFF", "-DKVRELAY_CUDA=OFF"]
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path, "-t", "kvrelay_proto_sources"], check=True)
    entries = json.loads((tmp_path / "compile_commands.json").read_text())
    commands = {entry["file"]: entry["command"] for entry in entries}

    def errors(source):
        command = commands[str(ROOT / source)]
        assert f"{prefix}/include" in command
        line = [*shlex.split(command), "-fsyntax-only"]
        result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)
        return result.stderr if result.returncode else ""

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        assert "".join(pool.map(errors, SOURCES)) == ""
