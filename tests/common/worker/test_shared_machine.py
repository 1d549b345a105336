"""Workers on one machine: one copy of their weights, and the CPUs of their threads."""

import contextlib
import os
import platform
import re
import uuid
from pathlib import Path

import pytest

from harness.calls import GREEDY, ids
from harness.checkpoints import tiny_copy
from harness.workers import Worker, started

CPU = ("--device", "cpu")
LINUX = tuple(int(number) for number in re.findall(r"\d+", platform.release())[:2])
needs_collapse = pytest.mark.skipif(LINUX < (6, 1), reason="needs MADV_COLLAPSE")


@pytest.fixture
def model(tmp_path):
    """A model that no other test's worker has."""
    folder = tiny_copy(tmp_path / "model")
    weights = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(weights[:8], "little")
    weights[start : start + 32 : 2] = uuid.uuid4().bytes  # The low bytes of 16 weights.
    (folder / "model.safetensors").write_bytes(weights)
    return folder


def weight_files(pid):
    """The inodes of the memory files from which a process maps weights."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    return set(re.findall(r"r--s \S+ \S+ (\d+) +/memfd:kvrelay-weights", maps))


def ask(worker):
    with worker.client() as client:
        return client.generate(ids(40), **GREEDY, logprobs=1).choices[0].logprobs


@needs_collapse
@pytest.mark.parametrize("weights", ["auto", "int8"])
def test_the_workers_of_up_hold_one_copy(model, weights):
    with started("up", *CPU, "--weights", weights, "--weight-cache", "off", model=model) as pair:
        own = pair.process.pid
        prefill, decode = Path(f"/proc/{own}/task/{own}/children").read_text().split()
        assert weight_files(prefill) == weight_files(decode) != set()


@needs_collapse
def test_a_worker_shares_with_a_frozen_one_and_outlives_it(model):
    with started("decode", *CPU, "--share-weights", "off", model=model) as alone:
        assert not weight_files(alone.process.pid)
        expected = ask(alone)
    with (
        started("prefill", *CPU, model=model) as first,
        Worker("decode", *CPU, model=model) as second,
    ):
        with first.frozen():
            second.start()
        assert weight_files(first.process.pid) == weight_files(second.process.pid) != set()
        first.stop()
        assert ask(second) == expected


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize(("setting", "num_bound"), [("on", 1), ("off", 0)])
def test_only_the_compute_pool_is_bound_and_within_the_mask(setting, num_bound):
    allowed = set(sorted(os.sched_getaffinity(0))[:2])
    with Worker("decode", *CPU, "--place-threads", setting, threads=2) as worker:
        worker.command[:0] = ["taskset", "-c", ",".join(map(str, allowed))]
        ask(worker.start())
        masks = []
        for thread in Path(f"/proc/{worker.process.pid}/task").iterdir():
            with contextlib.suppress(ProcessLookupError):  # Some threads come and go.
                masks.append(os.sched_getaffinity(int(thread.name)))
    assert all(mask <= allowed for mask in masks)
    assert sum(mask != allowed for mask in masks) == num_bound
