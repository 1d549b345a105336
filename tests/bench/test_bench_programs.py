"""The arithmetic of the programs that measure speed. No test here depends on a speed."""

import json

import pytest

from harness.paths import BIN, DATA, TINY
from harness.processes import output_of


def figures(program, *flags):
    """What one run of the program prints for the tiny model."""
    env = {"KVRELAY_MODEL": TINY, "KVRELAY_LISTEN": "127.0.0.1:0", "KVRELAY_THREADS": 1}
    return json.loads(output_of(BIN / program, *flags, "--repeat", 1, "--json", env=env))


def exactly(value):
    """Equal to `value`, apart from the rounding of a few operations on doubles."""
    return pytest.approx(value, rel=1e-15, abs=0)


def test_the_bench_reports_rates_and_their_shares_of_the_ceilings():
    run = figures("kvrelay-bench", "--prompt", 40, "--generate", 8, "--batch", 3)
    # The model has 3 layers of 147,456 weights and a head of 131,072. In each layer, 128 query
    # columns attend to 45 slots.
    flops = 2 * (3 * 147_456 + 131_072) + 4 * 45 * 3 * 128
    share = run["decode_tokens_per_s"] * flops / run["fma_peak_flops"]
    assert run["decode_share_of_fma"] == exactly(share)
    assert run["decode_tokens_per_s"] > 0
    assert run["prefill_tokens_per_s"] > 0


def test_the_bench_counts_the_kv_of_a_forked_prompt_once():
    def bytes_per_step(batch):
        run = figures("kvrelay-bench", "--prompt", 40, "--generate", 8, "--batch", batch, "--forks")
        bytes_per_s = run["decode_share_of_bandwidth"] * run["read_bytes_per_s"]
        return bytes_per_s / run["decode_tokens_per_s"] * batch

    # Halfway, each of two more forks has 5 slots of its own in 3 layers, at 256 bytes each.
    assert bytes_per_step(3) - bytes_per_step(1) == pytest.approx(2 * 5 * 3 * 256, abs=0.01)


def test_the_bench_counts_a_hybrids_state_once_for_each_sequence():
    def bytes_per_step(batch):
        flags = ["--model", DATA / "models/qwen3_5", "--kv-dtype", "f32", "--batch", batch]
        run = figures("kvrelay-bench", "--prompt", 40, "--generate", 8, *flags)
        bytes_per_s = run["decode_share_of_bandwidth"] * run["read_bytes_per_s"]
        return bytes_per_s / run["decode_tokens_per_s"] * batch

    # Two layers have 45 slots of 128 bytes. Three have 4 matrices of 16 by 16, and 3 rows of 128
    # channels.
    expected = 2 * 45 * 128 + 3 * 4 * (4 * 16 * 16 + 3 * 128)
    assert bytes_per_step(2) - bytes_per_step(1) == pytest.approx(expected, abs=0.01)


def test_the_transfer_bench_reports_its_ratios():
    flags = ["--prompt", 200, "--mebibytes", 1, "--kv-dtype", "f32", "--wire-dtype", "f16"]
    run = figures("kvrelay-transfer-bench", *flags)
    assert run["pages_share_of_tcp"] == exactly(run["pages_bytes_per_s"] / run["tcp_bytes_per_s"])
    ratio = run["pair_first_token_ms"] / run["alone_first_token_ms"]
    assert run["pair_over_alone"] == exactly(ratio)
    # In the time that the compute takes, the link must carry 199 tokens of 768 bytes.
    link_bytes = run["link_bytes_per_s"] * run["alone_first_token_ms"] / 1e3
    assert link_bytes == pytest.approx(199 * 768, abs=1)
