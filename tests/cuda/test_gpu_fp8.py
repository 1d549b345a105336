"""fp8 KV on the emulated GPU. The expected codes and scales come from NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from emulated import CPU, WINDOW, ask, assert_close, need, start

import kvrelay
from harness.calls import ids

PROMPT = ids(48)  # Whole pages, so that a prefill worker caches all and computes none twice.
FP8 = ("--kv-dtype", "fp8")


@pytest.fixture(autouse=True)
def cuda():
    need("cuda")


def planes(path):
    """The elements and any scales of each layer's keys and values, without empty slots."""
    state = kvrelay.load_state_dict(path, tensors="numpy")

    def used(array):
        return None if array is None else np.concatenate(array)[: len(PROMPT)]

    return [
        (used(layer[f"{x}_cache"]), used(layer.get(f"{x}_scale")))
        for layer in state.values()
        for x in "kv"
    ]


def converted(elements, scales, dtype):
    """What a cache of that type must hold when it is given these heads, which are of another."""
    values = elements.astype(np.float32) * (1 if scales is None else scales[..., None])
    if dtype not in ("int8", "fp8"):
        types = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
        return values.astype(types[dtype]), None
    scales = abs(values).max(axis=-1) / np.float32(127 if dtype == "int8" else 448)
    quotients = values / scales[..., None]
    if dtype == "int8":
        return np.rint(quotients).astype(np.int8), scales
    return quotients.astype(ml_dtypes.float8_e4m3fn), scales


def assert_same_bits(actual, expected):
    for (elements, scales), (expected_elements, expected_scales) in zip(
        actual, expected, strict=True
    ):
        assert elements.dtype == expected_elements.dtype
        assert elements.tobytes() == expected_elements.tobytes()
        np.testing.assert_array_equal(scales, expected_scales)


def hand_off(prefill, decode, folder):
    """The planes that the prefill worker computed, and those that the decode worker then holds."""
    with decode.client(retry_timeout=0) as client:
        session = client.create_session()
        assert session.append(PROMPT).remote_tokens == len(PROMPT)
        session.save(folder / "arrived")
    kvrelay.save_prefill(prefill.grpc, PROMPT, folder / "computed")
    return planes(folder / "computed"), planes(folder / "arrived")


OTHERS = [(1, "bf16"), (1, "int8"), (CPU, "f32"), (CPU, "int8"), (CPU, "fp8")]


@pytest.mark.parametrize("fp8_role", ["prefill", "decode"])
@pytest.mark.parametrize(("other_gpu", "other_dtype"), OTHERS)
def test_a_hand_off_converts_to_and_from_any_type(
    fleet, tmp_path, fp8_role, other_gpu, other_dtype
):
    sides = [(0, "fp8"), (other_gpu, other_dtype)]
    (from_gpu, from_dtype), (to_gpu, to_dtype) = sides if fp8_role == "prefill" else sides[::-1]
    flags = ("--transport", "grpc", "--kv-dtype")
    prefill = start(fleet, "prefill", from_gpu, *flags, from_dtype)
    decode = start(fleet, "decode", to_gpu, *flags, to_dtype, prefill=[prefill])
    computed, arrived = hand_off(prefill, decode, tmp_path)
    if from_dtype != to_dtype:
        computed = [converted(*plane, to_dtype) for plane in computed]
    assert_same_bits(arrived, computed)


def test_the_wire_alone_may_be_fp8(fleet, tmp_path):
    prefill = start(fleet, "prefill", 0)
    decode = start(fleet, "decode", CPU, "--wire-dtype", "fp8", prefill=[prefill])
    computed, arrived = hand_off(prefill, decode, tmp_path)
    assert_same_bits(arrived, [converted(*converted(*plane, "fp8"), "f16") for plane in computed])


def test_a_window_gives_the_cpus_answer(fleet):
    on_gpu, on_cpu = (start(fleet, "decode", gpu, *FP8) for gpu in (0, CPU))
    assert_close(ask(on_gpu, window=WINDOW), ask(on_cpu, window=WINDOW))


def test_a_session_is_exported_read_by_python_and_imported(fleet, tmp_path):
    paged, dense, again = (tmp_path / name for name in ("paged", "dense", "again"))
    source = fleet.client(start(fleet, "decode", 0, *FP8))
    session = source.create_session()
    session.append(PROMPT)
    session.save(paged)
    session.save(dense, dense=True)
    state = kvrelay.load_state_dict(paged, tensors="numpy")
    assert state[0]["k_cache"].dtype == ml_dtypes.float8_e4m3fn
    np.testing.assert_equal(
        dict(kvrelay.to_dense(state)), dict(kvrelay.load_state_dict(dense, tensors="numpy"))
    )
    with pytest.raises(kvrelay.InvalidArgumentError, match="dense"):
        session.save(again, dense=True, dtype="fp8")

    kvrelay.save_state_dict(state, paged)
    target = fleet.client(start(fleet, "decode", 1, *FP8, "--page-size", 5))
    (imported,) = target.import_sessions(paged)
    imported.save(again)
    assert_same_bits(planes(again), planes(paged))
    replies = [
        s.generate([9], temperature=0, logprobs=0, max_tokens=4) for s in (imported, session)
    ]
    assert_close(*replies)
