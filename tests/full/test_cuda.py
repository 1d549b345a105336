"""What can be checked of the CUDA back end with NVIDIA's tools, but without a GPU."""

import shutil
import sys
from pathlib import Path

import pytest

from harness.paths import ROOT
from harness.processes import output_of

NVCC = shutil.which("nvcc")
CUTLASS = Path(sys.prefix) / "include"

pytestmark = pytest.mark.skipif(not NVCC, reason="nvcc is not on the path")


@pytest.mark.skipif(not (CUTLASS / "cute").is_dir(), reason="CUTLASS is not installed")
def test_the_emulated_fragments_are_those_of_cutlass(tmp_path):
    program = tmp_path / "layouts"
    source = ROOT / "tests/full/cute_layouts.cc"
    command = [NVCC, "-std=c++17", "-I", ROOT, "-isystem", CUTLASS, source, "-o", program]
    output_of(*command, timeout=600)
    output_of(program)


def test_the_build_for_every_gpu_spills_no_register_and_stays_small():
    # With CI=true, a spill is an error.
    command = [ROOT / "scripts/build", "--preset", "dist", "kvrelay-gpu-check"]
    output_of(*command, env={"CI": "true"}, timeout=3600)
    program = (ROOT / "build/dist/bin/kvrelay-gpu-check").read_bytes()
    assert len(program) < 50e6
    for architecture in [b"sm_80", b"sm_89", b"sm_90a"]:
        assert b"-arch " + architecture in program
