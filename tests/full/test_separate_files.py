"""A folder is compiled as one unit, which hides a file's missing #include."""

import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor

from harness.paths import ROOT
from harness.processes import output_of


def test_every_source_file_compiles_alone(tmp_path):
    options = ["-DKVRELAY_UNITY=OFF", "-DKVRELAY_TESTS=OFF", "-DKVRELAY_CUDA=OFF"]
    output_of("cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", *options, timeout=600)
    output_of("cmake", "--build", tmp_path, "-t", "kvrelay_proto_sources", timeout=600)
    entries = json.loads((tmp_path / "compile_commands.json").read_text())
    commands = [entry["command"] for entry in entries if not entry["file"].endswith(".pb.cc")]
    assert len(commands) > 200

    def check(command):
        output_of(*shlex.split(command), "-fsyntax-only", timeout=600)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(check, commands))
