"""Compiles the repository's proto/ into the package.

The result is a descriptor set, not Python code: generated code demands a protobuf at least as new
as its generator, and would clash with stubs that an application makes from the same files.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileProtocol(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        output = root / "src/kvrelay/protocol.binpb"
        if (root / "PKG-INFO").exists() and output.exists():
            return  # a source distribution brings it along
        proto = root.parent.parent / "proto"
        files = sorted(path.relative_to(proto) for path in proto.glob("kvrelay/v1/*.proto"))
        if not files:
            raise FileNotFoundError(f"no .proto files in {proto}; build from a whole clone")
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports"]
        subprocess.run([*protoc, f"--descriptor_set_out={output}", *files], cwd=proto, check=True)
