"""kvrelay-load's made-up traffic beside real questions, on a real model."""

import json

import pytest

from harness.hub_models import SMOLLM2, pull
from harness.paths import BIN
from harness.processes import output_of
from harness.workers import started

# Model-written.
QUESTIONS = [
    "Why is the sky blue?",
    "How do I bake sourdough bread at home?",
    "Write a short story about a lighthouse keeper.",
    "What caused the fall of the Roman Empire?",
    "Explain how vaccines work.",
    "Plan a three-day trip to Lisbon.",
    "Write a Python function that merges two sorted lists.",
    "What should I say in a job interview about my weaknesses?",
]


def test_the_default_workload_drafts_as_real_questions_do(tmp_path):
    pull(SMOLLM2)
    (questions := tmp_path / "questions").write_text("\n".join(map(json.dumps, QUESTIONS)))
    with started("up", "--state-dir", "off", model=SMOLLM2) as pair:

        def share(*flags):
            flags += ("--target", pair.grpc, "--concurrency", 1, "--json", "-")
            report = json.loads(output_of(BIN / "kvrelay-load", *flags, timeout=3600))
            return report["series"][0]["runs"][0]["summary"]["accepted_draft_share"]

        # A client that sets no temperature gets 1 from this model.
        real = share("--prompts", questions, "--chat", "--temperature", "1", "--seed", "0")
        made_up = share("--requests", "8", "--seed", "0")
    print(f"accepted drafts: {real:.1%} of real answers, {made_up:.1%} of the default workload's")
    assert real > 0
    assert made_up == pytest.approx(real, abs=0.1)
