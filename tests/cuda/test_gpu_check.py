"""The archive of scripts/gpu-check, rehearsed with programs that run on the emulation."""

import os
import sys
from pathlib import Path

import pytest
from emulated import need

from harness.paths import ROOT
from harness.processes import output_of, run


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """The files, in another folder than the one that they were written to."""
    need("nccl")
    folder = tmp_path_factory.mktemp("gpu check")
    output_of(ROOT / "scripts/gpu-check", "--emulated", folder / "written")
    return (folder / "written").rename(folder / "moved")


def check(archive, folder, *arguments, fault=""):
    """Returns the finished process, and the outcome of each step as its report gives it."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {"PATH": path, "KVRELAY_EMULATED_GPU": fault, "CUDA_VISIBLE_DEVICES": None}
    process = run(archive / "run", "--tiny", *arguments, cwd=folder, env=env, timeout=600)
    summary = (folder / "gpu-report.md").read_text().partition("## Summary")[2]
    return process, dict(line[2:].split(": ", 1) for line in summary.strip().splitlines())


def test_every_step_passes_or_says_why_it_cannot_run_here(archive, tmp_path):
    process, outcomes = check(archive, tmp_path)
    assert process.returncode == 0, process.stdout
    passed = {step for step, outcome in outcomes.items() if outcome == "passed"}
    assert passed >= {"doctor", "kernels", "quantised", "ranks", "grpc", "nccl"}
    assert passed >= {"serving", "variants", "formats"}
    assert all(outcomes[step].startswith("skipped, as ") for step in outcomes.keys() - passed)
    assert [path.name for path in tmp_path.iterdir()] == ["gpu-report.md"]


def test_a_failed_step_is_reported_with_its_cause_and_the_next_still_runs(archive, tmp_path):
    process, outcomes = check(archive, tmp_path, "pairs", fault="wrong_products")
    assert process.returncode == 1
    assert outcomes == {"grpc": "FAILED", "nccl": "FAILED"}
    assert "GPU 0 failed its check" in process.stdout


def test_a_worker_does_without_a_hopper_kernel_that_is_wrong_for_its_heads(archive, tmp_path):
    process, outcomes = check(archive, tmp_path, "quantised", "serving", fault="wrong_warpgroups")
    assert outcomes == {"quantised": "passed", "serving": "passed"}
    assert "not using Hopper's kernel for prompts" in process.stdout


def test_an_unknown_step_is_refused_with_the_known_ones(archive, tmp_path):
    refused = run(archive / "run", "sped", cwd=tmp_path)
    assert refused.returncode == 2
    assert "sped is neither a part nor a step; use any of correctness, speed" in refused.stderr
