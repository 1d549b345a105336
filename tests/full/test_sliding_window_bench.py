"""scripts/bench measures the KV that a pair holds and ships for models with a sliding window."""

import subprocess

from harness.paths import BIN, ROOT


def test_a_long_sequence_holds_and_ships_within_a_tenth_of_what_it_needs(tmp_path):
    command = [ROOT / "scripts/bench", "--sliding-window", "--bin", BIN, "--cache-dir", tmp_path]
    report = subprocess.check_output([*command, "--threads", "2"], text=True)
    rows = [line.strip("|").split("|") for line in report.splitlines() if "MiB" in line]
    assert len(rows) == 4
    for name, _, all_kv, shipped, held_by_prefill, held_by_decode, *_ in rows:
        assert float(all_kv) > 1.9, name
        assert 0.99 < float(shipped) < 1.1, name
        assert 0.99 < float(held_by_prefill) < 1.1, name
        assert 0.99 < float(held_by_decode) < 1.1, name
