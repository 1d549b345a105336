"""guidellm and lm-evaluation-harness, unchanged, against a pair with a real model."""

import json
import sys
from pathlib import Path

import pytest

from harness.hub_models import SMOLLM2, pull
from harness.known_server import KnownServer
from harness.load import measure
from harness.processes import output_of
from harness.workers import started

TOOLS = Path(sys.executable).parent

QUESTIONS = [
    ("The capital of France is", ["Paris", "a small village in Peru", "cheese"]),
    ("Water freezes at zero degrees", ["Celsius", "of separation"]),
    ("Über den Wolken muss die Freiheit wohl", ["grenzenlos sein", "🌹"]),
    ("The ferry leaves at noon. " * 60 + "The ferry leaves at", ["noon", "midnight, or so"]),
]

TASK = """
task: local
dataset_path: json
dataset_kwargs: {{data_files: {{test: {data}}}}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: 0
metric_list: [{{metric: acc}}]
"""


def test_lm_eval_gets_the_log_likelihoods_of_its_transformers_back_end(tmp_path):
    folder = pull(SMOLLM2)
    lines = [json.dumps({"question": text, "choices": choices}) for text, choices in QUESTIONS]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    (tmp_path / "task.yaml").write_text(TASK.format(data=tmp_path / "data.jsonl"))

    def scores(model, arguments):
        command = [
            TOOLS / "lm_eval",
            "--model",
            model,
            "--model_args",
            arguments,
            "--tasks",
            "local",
        ]
        command += ["--include_path", tmp_path, "--batch_size", "4", "--device", "cpu"]
        output_of(*command, "--log_samples", "--output_path", tmp_path / model, timeout=1800)
        samples = next((tmp_path / model).rglob("samples_*.jsonl")).read_text().splitlines()
        answers = [each for line in samples for each in json.loads(line)["filtered_resps"]]
        return [float(score) for score, _ in answers], [is_greedy for _, is_greedy in answers]

    with started("up", "--kv-dtype", "f32", model=SMOLLM2) as pair:
        ours = scores(
            "local-completions",
            f"model={SMOLLM2},tokenizer={folder},base_url={pair.url}/v1/completions",
        )
    theirs = scores("hf", f"pretrained={folder},dtype=float32")
    print("largest difference:", max(abs(a - b) for a, b in zip(ours[0], theirs[0], strict=True)))
    assert len(ours[0]) == 9
    assert ours[0] == pytest.approx(theirs[0], abs=1e-3)
    assert ours[1] == theirs[1]


def guidellm(url, count, report):
    """Two users, with prompts of 40 tokens and answers of 8."""
    command = [
        TOOLS / "guidellm",
        "run",
        "--disable-console",
        "--output",
        f"kind=json,path={report}",
    ]
    command += ["--backend", f"kind=openai_http,target={url},request_format=/v1/completions"]
    command += ["--tokenizer", f"kind=hf_auto,model={pull(SMOLLM2)}"]
    command += ["--profile", "kind=concurrent,streams=2"]
    command += ["--constraint", f"kind=max_requests,count={count}"]
    command += ["--data", "kind=synthetic_text,prompt_tokens=40,output_tokens=8"]
    output_of(*command, timeout=1800)
    return json.loads(report.read_text())["benchmarks"][0]


def test_guidellm_gets_every_token_that_it_asks_for(tmp_path):
    pull(SMOLLM2)
    with started("up", model=SMOLLM2) as pair:
        requests = guidellm(pair.url, 6, tmp_path / "report.json")["requests"]["successful"]
    assert [each["output_tokens"] for each in requests] == [8] * 6


def test_guidellm_and_kvrelay_load_agree_on_a_server_whose_speed_is_steady(tmp_path):
    with KnownServer(first_token_s=0.4, gap_s=0.05).running() as server:
        theirs = guidellm(server.url, 12, tmp_path / "report.json")["metrics"]
        flags = ["--concurrency", 2, "--requests", 12, "--prompt-tokens", 40, "--output-tokens", 8]
        ours = measure("--target", server.url, "--spread", 0, *flags)["summary"]
    for own, other, factor in [
        ("first_token_ms", "time_to_first_token_ms", 1),
        ("per_token_ms", "inter_token_latency_ms", 1),
        ("total_ms", "request_latency", 1000),
    ]:
        figures = ours[own]["p50"], factor * theirs[other]["successful"]["median"]
        print(own, figures)
        assert figures[0] == pytest.approx(figures[1], rel=0.1)
