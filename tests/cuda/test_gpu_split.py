"""Workers whose model is split between the CPU and the emulated GPU."""

import re

import pytest
from emulated import (
    CPU,
    WINDOW,
    ask,
    assert_close,
    assert_kv_arrives_exactly,
    assert_remote_and_close,
    emulated,
    model_info,
    need,
    start,
)

from harness.calls import command
from harness.checkpoints import mixture_copy
from harness.paths import TINY
from harness.workers import client_of, run_worker

EMULATED_DECODE = emulated("kvrelay-decode")


@pytest.fixture(autouse=True)
def cuda():
    need("cuda")


def num_gpu_layers(info):
    last = info.placement[-1]
    return last.num_layers if last.device.startswith("cuda") else 0


def test_a_pair_with_different_splits_gives_the_cpus_answer_over_grpc(fleet, tmp_path):
    prefill = start(fleet, "prefill", 0, "--gpu-layers", 1)
    decode = start(fleet, "decode", 1, "--gpu-layers", 2, prefill=[prefill])
    assert_remote_and_close(decode, ask(start(fleet, "decode", CPU)))
    assert_kv_arrives_exactly(prefill, decode, tmp_path)
    assert "transport: gRPC, as NCCL needs every layer on the GPU" in decode.log()


def test_a_window_moves_on_both_devices_with_the_cpus_layers_mapped_from_disk(fleet, tmp_path):
    split = start(fleet, "decode", 0, "--gpu-layers", 1, "--offload-dir", tmp_path)
    assert_close(ask(split, window=WINDOW), ask(start(fleet, "decode", CPU), window=WINDOW))

    info = model_info(split)
    assert [part.offloaded for part in info.placement] == [True, False]
    assert sum(part.weight_bytes for part in info.placement) == info.weight_bytes
    rows = r"layers 0-1 on cpu-.*, mapped from disk\n +layers 2-2 on cuda"
    assert re.search(rows, command(split.grpc, "info").stdout)


def test_each_split_has_a_numerics_id_of_its_own(fleet):
    infos = [model_info(start(fleet, "decode", 0, "--gpu-layers", count)) for count in range(4)]
    assert [num_gpu_layers(info) for info in infos] == [0, 1, 2, 3]
    numerics_ids = [info.numerics_id for info in infos]
    assert len(set(numerics_ids)) == 4
    # With no layer or every layer on the GPU, the model is not split at all.
    unsplit = [model_info(start(fleet, "decode", gpu)).numerics_id for gpu in (CPU, 0)]
    assert unsplit == [numerics_ids[0], numerics_ids[3]]


@pytest.mark.parametrize(
    ("first_mib", "flags"),
    [(40, ()), (45, ("--draft-model", TINY))],
    ids=["alone", "with a draft model"],
)
def test_each_gpu_memory_limit_gets_the_layers_that_leave_room_for_a_whole_context(
    first_mib, flags
):
    # cuBLAS's workspace takes 32 MiB. A layer takes 0.3 MiB, and its KV 1 MiB for 2,048 tokens.
    flags += ("--kv-dtype", "f32", "--max-batch", 2)
    counts = []
    for mib in range(first_mib, 61):
        limit = ("--gpu-memory", f"{mib}MiB")
        with client_of("decode", *limit, *flags, program=EMULATED_DECODE) as client:
            info = client.model_info()
        assert info.max_context == 2048, mib
        counts.append(num_gpu_layers(info))
        if counts[-1] == 3:
            break
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2, 3}


def test_experts_leave_the_gpu_before_attention_does(fleet, tmp_path):
    model = mixture_copy(tmp_path / "model")  # Each layer's experts take 3 MiB.
    expected = ask(start(fleet, "decode", CPU, model=model))
    splits = set()
    for mib in (*range(56, 42, -2), 43):
        flags = ("--gpu-memory", f"{mib}MiB", "--max-batch", 2, "--prefill-chunk", 32)
        with start(fleet, "decode", 0, *flags, model=model) as worker:
            split = re.search(r"/cpu-\w+:(\S+)\+cuda|$", model_info(worker).numerics_id)[1]
            if split not in splits:
                assert_close(ask(worker), expected)
            if split == "0,experts:1":
                assert "experts on cpu-" in command(worker.grpc, "info").stdout
            splits.add(split)
    # Whole layers are small, so how many of them the lowest limits move is a matter of chance.
    of_experts_alone = {None, "0,experts:1", "0,experts:2", "0,experts:3"}
    assert of_experts_alone < splits <= {*of_experts_alone, "1,experts:3", "2,experts:3"}


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--transport=nccl", "every layer on the GPU"), ("--device=cpu", "--gpu-layers needs a GPU")],
)
def test_a_flag_that_contradicts_a_split_is_refused(flag, cause):
    result = run_worker("decode", "--gpu-layers=1", flag, program=EMULATED_DECODE)
    assert result.returncode == 1
    assert cause in result.stderr
