"""scripts/bench, with stand-ins for the programs whose speed it reports."""

import json
import math
import os
import re
import sys
import venv
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness.hub_models import SMOLLM2, pull
from harness.paths import BIN, ROOT, TINY
from harness.processes import run

LICENCE = Path("/usr/share/common-licenses/GPL-3")
REAL_PEER = os.environ.get("KVRELAY_TEST_PEER")

# Logs each run, and prints the next of its rates, or fails where that is None. A dict of rates is
# keyed by variant, and gives prefill's and decode's.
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
if isinstance(rates, dict):
    variant = pathlib.Path(words[1]).stem.split("-")[0] + "-rtr" * ("-rtr" in words)
    name = variant + "-bf16-kv" * ("-ctk" in words)
    prefill, rate = rates.get(name, (1, 1))
else:
    rate = rates[log.read_text().split().count(name)]
    prefill = 2 * (rate or 0)
log.write_text(f"{{log.read_text()}} {{name}}")
if rate is None:
    sys.exit("out of memory")
if program == "kvrelay-bench":
    assert "--kv-dtype" not in words
    instruction, peak = ("int8 dot", 4e11) if "int8" in words else ("bf16 dot", 1e11)
    print(json.dumps(dict(
        prefill_tokens_per_s=3 * rate, decode_tokens_per_s=rate, fma_peak_flops=peak,
        peak_instruction=instruction, read_bytes_per_s=2e10, prefill_share_of_fma=0.8,
        decode_share_of_fma=0.1, decode_share_of_bandwidth=0.5)))
else:
    pp, tg, pl = (words[words.index(f) + 1].split(",")[0] for f in ("-npp", "-ntg", "-npl"))
    print(f"| {{pp}} | {{tg}} | {{pl}} | 80 | 1.0 | {{prefill}} | 1.0 | {{rate}} | 2.0 | 1.0 |")
"""

# Takes 0.5 s for a step with prompts, and 0.05 s for any other. Its fault comes from --peer-flags.
VLLM_STAND_IN = """
import os, threading, time, types
SamplingParams = types.SimpleNamespace
def spin():
    while True:
        pass
class LLM:
    def __init__(self, log, fault=None, **arguments):
        assert not arguments["enable_prefix_caching"] and os.environ["VLLM_NO_USAGE_STATS"]
        print("loading")
        with open(log, "a") as file:
            file.write(" vllm-load")
        if fault == "crash":
            raise MemoryError("no room for the weights")
        if fault == "spin":
            threading.Thread(target=spin, daemon=True).start()
        self.llm_engine, self.fault, self.tokens_left = self, fault, []
    def add_request(self, name, prompt, sampling):
        self.tokens_left.append(2 if self.fault == "stop-early" else sampling.max_tokens)
        self.seconds = 0.5
    def has_unfinished_requests(self):
        return bool(self.tokens_left)
    def step(self):
        time.sleep(self.seconds)
        output = types.SimpleNamespace(outputs=[types.SimpleNamespace(token_ids=[0])])
        outputs = [output] * len(self.tokens_left)
        self.seconds, self.tokens_left = 0.05, [n - 1 for n in self.tokens_left if n > 1]
        return outputs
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

    def vllm_stand_in(self, fault="null"):
        environment = self.folder / "venv"
        venv.create(environment, symlinks=True)
        (packages,) = environment.glob("lib/*/site-packages")
        for name, text in {
            "vllm/__init__.py": VLLM_STAND_IN,
            "vllm/sampling_params.py": "class RequestOutputKind: DELTA = 1",
            "vllm-7.dist-info/METADATA": "Name: vllm\nVersion: 7",
            "vllm-7.dist-info/top_level.txt": "vllm",
        }.items():
            (packages / name).parent.mkdir(exist_ok=True)
            (packages / name).write_text(text)
        self.flags += ["--vllm", environment / "bin/python"]
        self.flags += ["--peer-flags", f"vLLM=log={self.log} fault={fault}"]

    def run(self, *flags):
        return run(ROOT / "scripts/bench", *self.flags, *flags, timeout=3600)

    def tables(self, *flags):
        result = self.run(*flags)
        assert result.returncode == 0, result.stderr
        tables = []
        for text in re.findall(r"(?:^\|.*\n)+", result.stdout, re.MULTILINE):
            lines = text.splitlines()[2:]
            rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
            tables.append({title: cells for title, *cells in rows})
        return tables

    def table(self, *flags):
        return self.tables(*flags)[0]

    def runs(self):
        return self.log.read_text().split()


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def median(cell):
    return float(cell.split()[0].replace(",", ""))


def test_engines_take_turns_and_each_round_has_its_own_ratio_against_its_fastest_peer(bench):
    bench.stand_in("kvrelay", [90, 60, 61])
    bench.stand_in("a", [30, 31, 32])
    bench.stand_in("b", [40, 20, 45])
    table = bench.table("--cases", "int8-prefill", "int8-decode")
    assert bench.runs() == ["kvrelay", "a", "b", "a", "b", "kvrelay", "b", "kvrelay", "a"]
    assert [row[:4] for row in table.values()] == [
        ["183 (180–270)", "62.0 (60.0–64.0)", "80.0 (40.0–90.0)", "2.90x (2.03–3.38)"],
        ["61.0 (60.0–90.0)", "31.0 (30.0–32.0)", "40.0 (20.0–45.0)", "1.94x (1.36–2.25)"],
    ]


def test_each_case_is_set_against_the_ceiling_of_its_own_instruction(bench):
    bench.stand_in("kvrelay", [10, 10])
    flags = ["--cases", "16bit-prefill", "int8-prefill", "int8-decode", "--rounds", 1]
    shares = [share for _, share in bench.table(*flags).values()]
    assert shares == ["80% of bf16 dot", "80% of int8 dot", "50% of reads"]
    report = " ".join(bench.run(*flags, "--report").stdout.split())
    assert "100 Gop/s in bf16 dot, 400 Gop/s in int8 dot" in report


def test_only_a_peer_far_behind_another_peer_is_spared_later_rounds(bench):
    bench.stand_in("kvrelay", [500, 500])
    bench.stand_in("fast", [50, 50])
    bench.stand_in("slow", [10])
    (row,) = bench.table("--cases", "int8-decode", "--rounds", 2).values()
    assert row[1:4] == ["50.0 (50.0–50.0)", "10.0 (1 round)", "10.00x (10.00–10.00)"]


def test_a_peer_is_credited_with_its_fastest_variant_in_each_case(bench):
    bench.stand_in("kvrelay", [100, 100])
    rates = {"F16": (200, 50), "F16-rtr": (300, 45), "BF16": (400, 35), "BF16-rtr": (700, 30)}
    bench.stand_in("fork", rates, features="AVX2 = 1 --run-time-repack")
    speeds, variants = bench.tables("--cases", "16bit-prefill", "16bit-decode", "--rounds", 2)
    assert [median(row[1]) for row in speeds.values()] == [700, 50]
    assert list(variants.values()) == [["BF16 -rtr"], ["F16"]]
    # Of the two losers, only the one that came close has further trials.
    assert (bench.runs().count("BF16"), bench.runs().count("F16-rtr")) == (1, 4)


def test_preparing_writes_the_files_of_the_chosen_cases_and_times_nothing(bench):
    bench.stand_in("kvrelay", [])
    bench.stand_in("peer", [])
    assert bench.run("--prepare", "--cases", "16bit-prefill", "int8-prefill").returncode == 0
    kinds = {path.stem.split("-")[0] for path in bench.folder.rglob("*.gguf")}
    assert kinds == {"F16", "BF16", "Q8_0"}
    assert bench.runs() == []


def test_a_python_peer_is_loaded_once_and_timed_by_phase_in_the_cases_that_it_supports(bench):
    bench.stand_in("kvrelay", [10] * 6)
    bench.vllm_stand_in()
    cases = ["16bit-prefill", "16bit-decode-batch", "int4-decode"]
    prefill, batch, int4 = bench.table("--cases", *cases, "--rounds", 2).values()
    assert 0.6 < median(prefill[1]) / (512 / 0.5) <= 1
    assert 0.65 < median(batch[1]) / (16 / 0.05) <= 1
    assert int4[1:3] == ["not run", "not run"]
    assert bench.runs().count("vllm-load") == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crash", "no room for the weights"),
        ("stop-early", "expected 1 first tokens, then 2 steps"),
        ("spin", "uses the CPU while idle"),
    ],
)
def test_a_python_peer_that_would_spoil_the_figures_ends_the_run(bench, fault, message):
    bench.stand_in("kvrelay", [10])
    bench.vllm_stand_in(fault)
    result = bench.run("--cases", "16bit-prefill")
    assert result.returncode == 1
    assert message in result.stderr


def test_a_python_that_lacks_the_engine_is_refused(bench):
    venv.create(bench.folder / "empty")
    result = bench.run("--openvino", bench.folder / "empty")
    assert result.returncode == 1
    assert "is not a Python that has openvino_genai" in result.stderr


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
    assert bench.table(*flags, "--report")["16-bit, decode after 512"][0] == "10.0"
    assert bench.table(*flags, "--resume")["16-bit, decode after 512"][0] == "20.0 (10.0–30.0)"
    assert "2 sittings" in bench.run(*flags, "--report").stdout


def test_resuming_repeats_a_broken_off_round_whole(bench):
    bench.stand_in("kvrelay", [10, 60])
    bench.stand_in("peer", [None, 30])
    flags = ["--cases", "int8-decode", "--rounds", 1]
    assert bench.run(*flags).returncode == 1
    assert bench.table(*flags, "--resume")["int8, decode after 512"][2] == "2.00x"


def test_resuming_forgets_the_samples_of_a_rebuilt_program(bench):
    flags = ["--cases", "16bit-decode", "--rounds", 1, "--resume"]
    bench.stand_in("kvrelay", [10])
    bench.table(*flags)
    bench.stand_in("kvrelay", [10, 20])
    assert bench.table(*flags)["16-bit, decode after 512"][0] == "20.0"


def test_writing_the_docs_again_replaces_only_its_own_block(bench):
    page = bench.folder / "page.md"
    page.write_text("Before.\n")
    bench.stand_in("kvrelay", [111, 222, 333])
    bench.stand_in("a&b", [50, 50, 50])
    flags = ["--cases", "int8-decode", "--rounds", 1, "--write-docs", "--page", page]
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
    assert list(table) == ["16-bit, prefill 512", "int4, decode after 512"]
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
    rows = [table[f"kvrelay {name}"] for name in ("f32", "int8", "int4")]
    sizes, perplexities, _, divergences = zip(*rows, strict=True)
    assert float(perplexities[0]) == pytest.approx(expected, rel=1e-3)
    assert 0 == float(divergences[0]) < float(divergences[1]) < float(divergences[2])
    assert float(sizes[0]) > float(sizes[1]) > float(sizes[2])


@pytest.mark.skipif(not REAL_PEER, reason="KVRELAY_TEST_PEER names no bin folder of llama.cpp")
def test_a_real_peer_runs_the_same_model_on_the_same_tokens(bench):
    flags = ["--model", pull(SMOLLM2), "--windows", 1, "--peer", f"peer={REAL_PEER}"]
    table = bench.table("--quality", *flags)
    _, perplexity, _, divergence = table["peer F16"]
    assert float(perplexity) == pytest.approx(float(table["kvrelay f32"][1]), rel=5e-3)
    assert abs(float(divergence)) < 1e-3 < float(table["peer Q4_0"][3])
    assert abs(float(table["peer BF16"][3])) < 1e-3


@pytest.mark.parametrize("peer", ["openvino", "vllm"])
def test_a_real_python_peer_runs_a_prompt_and_a_batch(bench, peer):
    variable = f"KVRELAY_TEST_{peer.upper()}"
    if variable not in os.environ:
        pytest.skip(f"{variable} names no Python that has it")
    flags = ["--model", pull(SMOLLM2), "--rounds", 1, f"--{peer}", os.environ[variable]]
    table = bench.table("--cases", "16bit-prefill", "16bit-decode-batch", *flags)
    assert [median(row[1]) > 0 for row in table.values()] == [True, True]
