"""guidellm and lm-evaluation-harness, unchanged, against a pair with a real model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from programs import SMOLLM2, pull, up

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
        subprocess.run([*command, "--log_samples", "--output_path", tmp_path / model], check=True)
        samples = next((tmp_path / model).rglob("samples_*.jsonl")).read_text().splitlines()
        answers = [each for line in samples for each in json.loads(line)["filtered_resps"]]
        return [float(score) for score, _ in answers], [is_greedy for _, is_greedy in answers]

    with up(SMOLLM2, "--kv-dtype", "f32", "--threads", "1") as (_, url):
        ours = scores(
            "local-completions", f"model={SMOLLM2},tokenizer={folder},base_url={url}/v1/completions"
        )
    theirs = scores("hf", f"pretrained={folder},dtype=float32")
    print("largest difference:", max(abs(a - b) for a, b in zip(ours[0], theirs[0], strict=True)))
    assert len(ours[0]) == 9
    assert ours[0] == pytest.approx(theirs[0], abs=1e-3)
    assert ours[1] == theirs[1]


def test_guidellm_gets_every_token_that_it_asks_for(tmp_path):
    pull(SMOLLM2)
    with up(SMOLLM2, "--threads", "1") as (_, url):
        command = [TOOLS / "guidellm", "run", "--backend", f"kind=openai_http,target={url}"]
        command += ["--profile", "kind=concurrent,streams=2", "--disable-console"]
        command += ["--constraint", "kind=max_requests,count=6"]
        command += ["--data", "kind=synthetic_text,prompt_tokens=40,output_tokens=8"]
        subprocess.run([*command, "--output", f"kind=json,path={tmp_path / 'r.json'}"], check=True)
    requests = json.loads((tmp_path / "r.json").read_text())["benchmarks"][0]["requests"]
    assert [each["output_tokens"] for each in requests["successful"]] == [8] * 6
