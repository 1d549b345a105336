"""The programs on the emulated GPU, compared with a worker on the CPU."""

import json
import re
import shutil
import signal

import pytest
from emulated import (
    CPU,
    WINDOW,
    ask,
    assert_close,
    assert_kv_arrives_exactly,
    assert_remote_and_close,
    back_ends,
    emulated,
    model_info,
    need,
    start,
)

from harness.paths import BIN, TINY
from harness.processes import eventually, output_of, run
from harness.workers import run_worker

EMULATED_DECODE = emulated("kvrelay-decode")
MIB = 1 << 20


@pytest.fixture(autouse=True)
def cuda():
    need("cuda")


@pytest.mark.parametrize(("prefill_gpu", "decode_gpu"), [(0, 1), (0, CPU), (CPU, 0)])
def test_either_worker_on_the_gpu_gives_the_cpus_answer_over_grpc(fleet, prefill_gpu, decode_gpu):
    prefill = start(fleet, "prefill", prefill_gpu)
    decode = start(fleet, "decode", decode_gpu, "--transport", "grpc", prefill=[prefill])
    assert_remote_and_close(decode, ask(start(fleet, "decode", CPU)))
    assert not any(sample.value for sample in prefill.samples("kvrelay_nccl_bytes_total"))


def test_the_kv_that_arrives_over_grpc_is_the_kv_that_was_computed(fleet, tmp_path):
    prefill = start(fleet, "prefill", 0)
    decode = start(fleet, "decode", 1, "--page-size", 5, "--transport", "grpc", prefill=[prefill])
    assert_kv_arrives_exactly(prefill, decode, tmp_path)


def test_quantised_weights_and_windows_give_the_cpus_answer(fleet):
    flags = ("--weights", "int8", "--kv-dtype", "int8", "--weight-cache", "off")
    on_gpu, on_cpu = (start(fleet, "decode", gpu, *flags) for gpu in (0, CPU))
    assert_close(ask(on_gpu, window=WINDOW), ask(on_cpu, window=WINDOW))


@pytest.mark.parametrize(
    "layout", ["contiguous", "contiguous-by-layer", "contiguous --gpu-layers 1"]
)
def test_every_layout_gives_the_cpus_answer_beside_a_draft_model_and_when_split(fleet, layout):
    expected = ask(start(fleet, "decode", CPU, "--draft-tokens", 0), n=2, max_tokens=12)
    flags = ("--kv-layout", *layout.split())
    prefill = start(fleet, "prefill", 0, *flags)
    flags += ("--draft-model", TINY, "--max-batch", 2)
    decode = start(fleet, "decode", 1, *flags, prefill=[prefill])
    assert_remote_and_close(decode, expected, max_tokens=12)


@pytest.mark.parametrize("limit", ["96MiB", "0.78125%"])
def test_the_pool_takes_what_the_gpu_memory_limit_leaves(fleet, limit):
    # The emulated device has 12 GiB. cuBLAS's workspace takes 32 MiB, and the model a few.
    stats = fleet.client(fleet.decode("--gpu-memory", limit, program=EMULATED_DECODE)).cache_stats()
    assert 40 * MIB < stats.total_pages * stats.page_bytes < 50 * MIB


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu-memory 100MiB --kv-memory 100MiB", "--gpu-memory"),
        ("--gpu-memory 101%", "up to 100%"),
        ("--device cuda:9", "no GPU 9"),
    ],
)
def test_a_limit_or_a_device_that_cannot_be_had_is_refused(flags, cause):
    assert cause in run_worker("decode", *flags.split(), program=EMULATED_DECODE).stderr


@pytest.mark.parametrize(
    ("flags", "prefill_chunk", "max_batch"),
    [
        ("", 2048, 256),
        ("--max-batch 3", 2048, 3),
        ("--prefill-chunk 256 --max-batch 64", 256, 64),
        ("--gpu-memory 96MiB", 256, 64),
        ("--gpu-layers 2", 256, 64),
    ],
)
def test_steps_are_larger_where_a_gpu_has_the_whole_model_and_memory_to_spare(
    fleet, flags, prefill_chunk, max_batch
):
    worker = start(fleet, "decode", 0, "--transport", "grpc", *flags.split())
    assert f"steps of up to {prefill_chunk} prompt tokens and {max_batch} sequences" in worker.log()


@pytest.fixture
def up(fleet, tmp_path):
    """Starts `kvrelay up` on the four emulated GPUs."""
    need("nccl")
    for name in ("kvrelay", "kvrelay-decode", "kvrelay-prefill"):
        shutil.copy(emulated(name), tmp_path / name)
    flags = ("--kv-memory", "1MiB", "--max-batch", 2)
    return lambda more: fleet.worker("up", *flags, *more.split(), program=tmp_path / "kvrelay")


@pytest.mark.parametrize("flags", ["", "--tensor-parallel 2"])
def test_up_gives_each_worker_gpus_of_its_own_if_there_are_enough(fleet, up, flags):
    pair = up(flags)
    assert_remote_and_close(pair, ask(start(fleet, "decode", CPU)))
    eventually(lambda: pair.metric("nccl_links_total") == 1)


@pytest.mark.parametrize("flags", ["--device cuda:2", "--tensor-parallel 4"])
def test_up_holds_the_weights_once_where_two_workers_would_share_gpus(fleet, up, flags):
    alone = up(flags)
    assert_close(ask(alone), ask(start(fleet, "decode", CPU)))
    assert alone.stop(signal.SIGINT) == 0
    assert alone.log().count("of weights on") == 1


def test_without_a_gpu_the_real_program_says_so_and_uses_the_cpu_unless_told_not_to(fleet):
    automatic = fleet.decode()
    assert "/cpu-" in model_info(automatic).numerics_id
    assert "no GPU was found" in automatic.log()
    for flag, cause in [
        ("--device=cuda", "no GPU was found"),
        ("--transport=nccl", "NCCL needs a GPU"),
    ]:
        refused = run_worker("decode", flag)
        assert refused.returncode == 1
        assert cause in refused.stderr


def test_no_shipped_program_contains_the_emulation():
    def mentions_emulation(program):
        return b"emulated GPU" in program.read_bytes()

    assert mentions_emulation(EMULATED_DECODE)
    for name in ["kvrelay", "kvrelay-decode", "kvrelay-prefill", "kvrelay-gpu-check"]:
        assert not mentions_emulation(BIN / name)


def test_the_doctor_says_what_is_usable_and_why_not():
    report = json.loads(run(BIN / "kvrelay", "doctor", "--json").stdout)
    assert report["devices"]["cpu"]["usable"] is True
    assert "no GPU was found" in report["devices"]["cuda:0"]["detail"]
    assert report["versions"]["cuda"]["usable"] is True
    assert report["transports"]["grpc"]["usable"] is True
    assert report["transports"]["nccl"]["usable"] is False


def test_the_gpu_check_runs_the_suite_and_then_prints_every_rate():
    output = output_of(
        emulated("kvrelay-gpu-check"), "--tiny", "--gtest_filter=*EmbedCanAdd*", timeout=600
    )
    for text in ["PASSED  ] 1 test", "ceilings:", "bf16 prefill", "int4 decode", "pinned memory"]:
        assert text in output
    assert ("GPU 1's, over NCCL" if "nccl" in back_ends() else "NCCL was not measured") in output


def test_the_gpu_check_is_small_and_needs_only_the_c_library():
    program = BIN / "kvrelay-gpu-check"
    assert program.stat().st_size < 50e6
    libraries = run(program, env={"LD_TRACE_LOADED_OBJECTS": 1}).stdout
    assert "libc.so" in libraries
    for line in libraries.splitlines():
        assert re.search(r"linux-vdso|ld-linux|lib(c|m|dl|rt|pthread)\.so", line)
    result = run(program)
    assert result.returncode == 1
    assert "no GPU was found" in result.stdout
