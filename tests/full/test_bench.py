"""scripts/bench, with stand-ins for the programs whose speed it reports."""

import json
import math
import os
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness.hub_models import SMOLLM2, pull
from harness.paths import BIN, ROOT, TINY
from harness.processes import run

LICENCE = Path("/usr/share/common-licenses/GPL-3")
REAL_PEER = os.environ.get("KVRELAY_TEST_PEER")

# Logs each run, and prints the next of its rates, or fails where that is None.
STAND_IN = """
import json, pathlib, sys
name, rates, features, log = {settings!r}
program, words = pathlib.Path(sys.argv[0]).name, sys.argv[1:]
if program == "llama-perplexity":
    sys.exit(f"system_info: n_threads = 1 | {{features}} |")
if program == "llama-quantize":
    pathlib.Path(words[1]).touch()
    sys.exit()
if words in (["--help"], ["--version"]):
    print("version: 7", features)
    sys.exit()
log = pathlib.Path(log)
rate = rates[log.read_text().split().count(name)]
log.write_text(f"{{log.read_text()}} {{name}}")
if rate is None:
    sys.exit("out of memory")
if program == "kvrelay-bench":
    print(json.dumps(dict(
        prefill_tokens_per_s=3 * rate, decode_tokens_per_s=rate, fma_peak_flops=1e11,
        read_bytes_per_s=2e10, prefill_share_of_fma=0.8, decode_share_of_fma=0.1,
        decode_share_of_bandwidth=0.5)))
else:
    pp, tg, pl = (words[words.index(f) + 1].split(",")[0] for f in ("-npp", "-ntg", "-npl"))
    print(f"| {{pp}} | {{tg}} | {{pl}} | 80 | 1.0 | {{2 * rate}} | 1.0 | {{rate}} | 2.0 | 1.0 |")
"""


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "log"
        self.log.touch()
        self.flags = ["--bin", BIN, "--model", TINY, "--cache-dir", folder]

    def stand_in(self, name, rates, features="AVX2 = 1"):
        (self.folder / name).mkdir(exist_ok=True)
        code = STAND_IN.format(settings=(name, rates, features, str(self.log)))
        for program in [
            "kvrelay-bench",
            "llama-batched-bench",
            "llama-perplexity",
            "llama-quantize",
        ]:
            path = self.folder / name / program
            path.write_text(f"#!{sys.executable}{code}")
            path.chmod(0o755)
        is_ours = name == "kvrelay"
        self.flags += ["--bin", path.parent] if is_ours else ["--peer", f"{name}={path.parent}"]

    def run(self, *flags):
        return run(ROOT / "scripts/bench", *self.flags, *flags, timeout=3600)

    def table(self, *flags):
        result = self.run(*flags)
        assert result.returncode == 0, result.stderr
        lines = re.findall(r"^\| (.*) \|$", result.stdout, re.MULTILINE)[2:]
        rows = [[cell.strip() for cell in line.split("|")] for line in lines]
        return {title: cells for title, *cells in rows}

    def runs(self):
        return self.log.read_text().split()


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_engines_take_turns_and_the_ratio_is_of_medians_against_the_faster_peer(bench):
    bench.stand_in("kvrelay", [90, 60, 61])
    bench.stand_in("a", [30, 31, 32])
    bench.stand_in("b", [40, 20, 45])
    table = bench.table("--cases", "16bit-prefill-long", "16bit-decode-long")
    assert bench.runs() == ["kvrelay", "a", "b", "a", "b", "kvrelay", "b", "kvrelay", "a"]
    assert list(table.values()) == [
        ["183 (180–270)", "62.0 (60.0–64.0)", "80.0 (40.0–90.0)", "2.29x", "80% of FMA"],
        ["61.0 (60.0–90.0)", "31.0 (30.0–32.0)", "40.0 (20.0–45.0)", "1.52x", "50% of reads"],
    ]


def test_only_a_peer_far_behind_another_peer_is_spared_later_rounds(bench):
    bench.stand_in("kvrelay", [500, 500])
    bench.stand_in("fast", [50, 50])
    bench.stand_in("slow", [10])
    (row,) = bench.table("--cases", "16bit-decode", "--rounds", 2).values()
    assert row[1:4] == ["50.0 (50.0–50.0)", "10.0 (1 round)", "10.00x"]


def test_a_peer_that_can_repack_is_credited_with_its_better_way(bench):
    bench.stand_in("kvrelay", [100, 100])
    bench.stand_in("fork", [40, 50, 60, 30], features="AVX2 = 1 --run-time-repack")
    (row,) = bench.table("--cases", "int8-decode", "--rounds", 2).values()
    assert row[1] == "55.0 (50.0–60.0)"


def test_a_peer_without_vector_instructions_is_refused_before_anything_is_timed(bench):
    bench.stand_in("kvrelay", [1])
    bench.stand_in("plain", [1], features="AVX = 1 | AVX2 = 0 | NEON = 0")
    result = bench.run()
    assert result.returncode == 1
    assert "peer plain reports neither AVX2 nor NEON" in result.stderr
    assert bench.runs() == []


def test_a_broken_off_run_can_be_reported_and_resumed(bench):
    bench.stand_in("kvrelay", [10, None, 20, 30])
    flags = ["--cases", "16bit-decode"]
    assert "out of memory" in bench.run(*flags).stderr
    assert bench.table(*flags, "--report")["16-bit, decode, batch 1"][0] == "10.0"
    assert bench.table(*flags, "--resume")["16-bit, decode, batch 1"][0] == "20.0 (10.0–30.0)"
    assert "2 sittings" in bench.run(*flags, "--report").stdout


def test_resuming_forgets_the_samples_of_a_rebuilt_program(bench):
    flags = ["--cases", "16bit-decode", "--rounds", 1, "--resume"]
    bench.stand_in("kvrelay", [10])
    bench.table(*flags)
    bench.stand_in("kvrelay", [10, 20])
    assert bench.table(*flags)["16-bit, decode, batch 1"][0] == "20.0"


def test_writing_the_docs_again_replaces_only_its_own_block(bench):
    page = bench.folder / "page.md"
    page.write_text("Before.\n")
    bench.stand_in("kvrelay", [111, 222, 333])
    bench.stand_in("a&b", [50, 50, 50])
    flags = ["--cases", "16bit-decode", "--rounds", 1, "--write-docs", "--page", page]
    bench.table(*flags)
    bench.table(*flags, "--threads", 2)
    page.write_text(page.read_text() + "After.\n")
    bench.table(*flags)

    text = page.read_text()
    assert text.startswith("Before.\n") and text.endswith("After.\n")
    assert re.findall(r"\d\.\d\dx", text) == ["6.66x", "4.44x"]
    assert str(bench.folder) not in text
    image = ElementTree.parse(bench.folder / re.search(r"!\[.*\]\((.*)\)", text)[1])
    assert {"a&b", "333", "6.66x"} <= set(image.getroot().itertext())


def test_a_model_that_would_be_converted_wrongly_is_refused(bench):
    model = bench.folder / "scaled"
    model.mkdir()
    (model / "model.safetensors").symlink_to(TINY / "model.safetensors")
    config = json.loads((TINY / "config.json").read_text())
    config["rope_parameters"]["rope_type"] = "llama3"
    (model / "config.json").write_text(json.dumps(config))
    bench.stand_in("peer", [1])
    assert "rope_type llama3" in bench.run("--model", model).stderr


def test_the_real_program_is_measured_without_peers(bench):
    table = bench.table("--cases", "16bit-prefill", "int4-decode", "--rounds", 1)
    assert list(table) == ["16-bit, prefill 512", "int4, decode, batch 1"]
    assert all(float(rate.replace(",", "")) > 0 for rate, _ in table.values())


def test_the_unquantised_perplexity_is_that_of_transformers(bench):
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    ids = PreTrainedTokenizerFast.from_pretrained(TINY)(LICENCE.read_text()).input_ids
    windows = torch.tensor(ids[:1024]).view(2, 512)
    labels = windows.clone()
    labels[:, :257] = -100
    model = AutoModelForCausalLM.from_pretrained(TINY, dtype=torch.float32).eval()
    expected = math.exp(model(windows, labels=labels).loss.item())

    table = bench.table("--quality", "--windows", 2)
    sizes, perplexities, _, divergences = zip(*table.values(), strict=True)
    assert float(perplexities[0]) == pytest.approx(expected, rel=1e-3)
    assert 0 == float(divergences[0]) < float(divergences[1]) < float(divergences[2])
    assert float(sizes[0]) > float(sizes[1]) > float(sizes[2])


@pytest.mark.skipif(not REAL_PEER, reason="KVRELAY_TEST_PEER names no bin folder of llama.cpp")
def test_a_real_peer_runs_the_same_model_on_the_same_tokens(bench):
    flags = ["--model", pull(SMOLLM2), "--windows", 1, "--peer", f"peer={REAL_PEER}"]
    table = bench.table("--quality", *flags)
    _, perplexity, _, divergence = table["peer F16"]
    assert float(perplexity) == pytest.approx(float(table["kvrelay unquantised"][1]), rel=5e-3)
    assert abs(float(divergence)) < 1e-3 < float(table["peer Q4_0"][3])
