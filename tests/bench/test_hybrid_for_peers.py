"""scripts/bench gives its peers a Gated DeltaNet hybrid."""

import json
import os
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from harness.paths import BIN, ROOT, TINY
from harness.processes import run

RECURRENT, ATTENTION = "linear_attention", "full_attention"
CONFIG = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "layer_types": [RECURRENT, ATTENTION] * 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0},
    "tie_word_embeddings": True,
    # Value heads share key heads, and GGUF has them in another order.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
# The shape of each tensor, and the deviation of its values. None is constant, so that a tensor
# that is converted wrongly changes the output.
MIXERS = {
    RECURRENT: {
        "linear_attn.in_proj_qkv.weight": ((1280, 256), 0.06),
        "linear_attn.in_proj_z.weight": ((768, 256), 0.06),
        "linear_attn.in_proj_a.weight": ((6, 256), 0.06),
        "linear_attn.in_proj_b.weight": ((6, 256), 0.06),
        "linear_attn.conv1d.weight": ((1280, 1, 4), 0.5),
        "linear_attn.A_log": ((6,), 1),
        "linear_attn.dt_bias": ((6,), 1),
        "linear_attn.norm.weight": ((128,), 1),
        "linear_attn.out_proj.weight": ((256, 768), 0.03),
    },
    ATTENTION: {
        "self_attn.q_proj.weight": ((1024, 256), 0.06),
        "self_attn.k_proj.weight": ((256, 256), 0.06),
        "self_attn.v_proj.weight": ((256, 256), 0.06),
        "self_attn.o_proj.weight": ((256, 512), 0.2),
        "self_attn.q_norm.weight": ((256,), 0.3),
        "self_attn.k_norm.weight": ((256,), 0.3),
    },
}
EVERY_LAYER = {
    "input_layernorm.weight": ((256,), 0.3),
    "post_attention_layernorm.weight": ((256,), 0.3),
    **{f"mlp.{name}_proj.weight": ((256, 256), 0.06) for name in ("gate", "up", "down")},
}


def small_hybrid(folder, **changes):
    folder.mkdir()
    sizes = {"embed_tokens.weight": ((1024, 256), 0.1), "norm.weight": ((256,), 0.3)}
    for i, kind in enumerate(CONFIG["layer_types"]):
        sizes |= {f"layers.{i}.{name}": size for name, size in (MIXERS[kind] | EVERY_LAYER).items()}
    random = np.random.default_rng(0)
    tensors = {
        f"model.{name}": random.normal(0, deviation, shape).astype(ml_dtypes.bfloat16)
        for name, (shape, deviation) in sizes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    shutil.copy(TINY / "tokenizer.json", folder)
    return folder


def bench(folder, *flags, **changes):
    model = small_hybrid(folder / "hybrid", **changes)
    flags = ["--bin", BIN, "--cache-dir", folder, "--model", model, *flags]
    return run(ROOT / "scripts/bench", *flags, timeout=3600)


def rows(result):
    assert result.returncode == 0, result.stderr
    table = re.search(r"(?:^\|.*\n)+", result.stdout, re.MULTILINE)[0]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    return {title: rest for title, *rest in cells}


def installed(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} names no peer")


@pytest.mark.parametrize(
    "change",
    [{"layer_types": [RECURRENT, ATTENTION, ATTENTION, RECURRENT]}, {"linear_value_head_dim": 64}],
)
def test_a_hybrid_that_gguf_cannot_describe_is_refused(tmp_path, change):
    for name in ("llama-batched-bench", "llama-perplexity"):
        (tmp_path / name).symlink_to(shutil.which("true"))
    result = bench(tmp_path, "--peer", f"peer={tmp_path}", **change)
    ((setting, value),) = change.items()
    assert result.returncode == 1
    assert f"has {setting} {value}, and only" in result.stderr


def test_llama_cpp_gives_the_probabilities_of_kvrelay(tmp_path):
    peer = f"peer={installed('KVRELAY_TEST_PEER')}"
    table = rows(bench(tmp_path, "--quality", "--windows", 1, "--peer", peer))
    for kind in ("F16", "BF16"):
        assert abs(float(table[f"peer {kind}"][3])) < 1e-3 < float(table["peer Q4_0"][3])


@pytest.mark.parametrize("peer", ["openvino", "vllm"])
def test_a_python_peer_runs_a_prompt_and_a_batch(tmp_path, peer):
    flags = [f"--{peer}", installed(f"KVRELAY_TEST_{peer.upper()}"), "--rounds", 1]
    table = rows(bench(tmp_path, "--cases", "16bit-prefill", "16bit-decode-batch", *flags))
    assert [float(row[1].replace(",", "")) > 0 for row in table.values()] == [True, True]
