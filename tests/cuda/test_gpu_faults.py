"""Workers with the default --device and --kv-dtype, on an emulated GPU that is absent or faulty."""

import signal

import pytest
from emulated import ask, assert_close, emulated, model_info, need

from harness.checkpoints import tiny_copy
from harness.workers import run_worker, with_tokenizer

FLAGS = ("--kv-memory", "1MiB", "--state-dir", "off")


@pytest.fixture(autouse=True)
def cuda():
    need("cuda")


def with_fault(fault):
    """The options of a worker whose GPU has one of the faults of emulation/device.h."""
    env = {"CUDA_VISIBLE_DEVICES": 0, "KVRELAY_EMULATED_GPU": fault}
    return {"program": emulated("kvrelay-decode"), "env": env}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("old_driver", "driver is for CUDA 11.4"), ("wrong_products", "failed its check")],
)
def test_a_gpu_that_is_present_but_unusable_stops_the_start_with_the_cause(fault, cause):
    result = run_worker("decode", *FLAGS, **with_fault(fault))
    assert result.returncode == 1
    assert cause in result.stderr
    assert "--device cpu" in result.stderr


@pytest.mark.parametrize(
    ("fault", "flags", "num_gpu_layers"),
    [
        ("absent", "", 0),
        ("old_driver", "--device cpu", 0),
        ("old_driver", "--gpu-layers 0", 0),
        ("", "--gpu-layers 2", 2),
    ],
)
def test_the_cpu_takes_the_layers_that_no_gpu_does_and_the_metrics_say_so(
    fleet, fault, flags, num_gpu_layers
):
    worker = fleet.decode(*FLAGS, *flags.split(), **with_fault(fault))
    devices = [sample.labels["device"] for sample in worker.samples("kvrelay_device_layers")]
    assert any(device.startswith("cpu-") for device in devices)
    assert worker.metric("device_layers", device="cuda-sm90") == num_gpu_layers


def test_a_failed_graph_capture_falls_back_to_launches_with_the_same_answer(fleet):
    expected = ask(fleet.decode(*FLAGS, **with_fault("")))
    for fault in ["launch", "end", "instantiation"]:
        worker = fleet.decode(*FLAGS, **with_fault(fault))
        assert_close(ask(worker), expected)
        assert worker.stop(signal.SIGTERM) == 0
        assert "cannot record a CUDA graph" in worker.log(), fault


def test_quantised_weights_get_a_bf16_cache_as_their_activations_are(fleet, tmp_path):
    model = with_tokenizer("qwen2", tmp_path)  # It is stored in f32.
    for weights, kv_type in [("auto", "f16"), ("int8", "bf16")]:
        flags = ("--weights", weights, "--weight-cache", "off", "--max-batch", 2)
        worker = fleet.decode(*FLAGS, *flags, model=model, **with_fault(""))
        assert model_info(worker).numerics_id.endswith(f"/kv-{kv_type}")


def test_a_bf16_models_cache_holds_values_beyond_f16_by_default_and_f16_refuses_them(
    fleet, tmp_path
):
    # These powers of two cancel, so the logits stay those of the tiny model.
    layer = "model.layers.0.self_attn."
    factors = {layer + "v_proj.weight": 2**20, layer + "o_proj.weight": 2**-20}
    model, healthy = tiny_copy(tmp_path / "model", factors), with_fault("")
    expected = ask(fleet.decode(*FLAGS, **healthy))
    assert_close(ask(fleet.decode(*FLAGS, model=model, **healthy)), expected)

    result = run_worker("decode", *FLAGS, "--kv-dtype", "f16", model=model, **healthy)
    assert result.returncode == 1
    assert "not finite" in result.stderr
