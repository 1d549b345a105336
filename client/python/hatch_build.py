"""Compiles the repository's proto/ into the package, and adds the programs to the platform wheel.

`scripts/package portable` asks for that wheel by naming a folder of programs and their libraries in
KVRELAY_WHEEL_PROGRAMS. Any other build gives the client alone.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

PROGRAMS = os.environ.get("KVRELAY_WHEEL_PROGRAMS")
# scripts/lib/portable/floor.py has checked that the programs keep this promise.
PLATFORM_TAG = "py3-none-manylinux_2_34_x86_64"
COMMANDS = ["kvrelay", "kvrelay-prefill", "kvrelay-decode", "kvrelay-load", "kvrelay-bench"]


def compile_protocol(root: Path) -> None:
    """Writes a descriptor set, not Python code.

    Generated code demands a protobuf at least as new as its generator, and would clash with stubs
    that an application makes from the same files.
    """
    output = root / "src/kvrelay/protocol.binpb"
    if (root / "PKG-INFO").exists() and output.exists():
        return  # a source distribution brings it along
    proto = root.parent.parent / "proto"
    files = sorted(path.relative_to(proto) for path in proto.glob("kvrelay/v1/*.proto"))
    if not files:
        raise FileNotFoundError(f"no .proto files in {proto}; build from a whole clone")
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports"]
    subprocess.run([*protoc, f"--descriptor_set_out={output}", *files], cwd=proto, check=True)


class AddFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        compile_protocol(root)
        if PROGRAMS:
            build_data.update(tag=PLATFORM_TAG, pure_python=False)
            build_data["force_include"] |= {
                PROGRAMS: "kvrelay_programs",
                str(root / "programs/__init__.py"): "kvrelay_programs/__init__.py",
            }


class AddCommands(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        commands = COMMANDS if PROGRAMS else []
        metadata["scripts"] = {c: f"kvrelay_programs:{c.replace('-', '_')}" for c in commands}
