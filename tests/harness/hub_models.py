"""Real checkpoints from the model hub, for tests/full."""

import pytest

from harness.paths import BIN
from harness.processes import run

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GPT2 = "openai-community/gpt2"


def pull(model):
    """Returns the model's folder. Skips the test if the hub does not serve it."""
    result = run(BIN / "kvrelay", "pull", model, timeout=3600)
    if result.returncode != 0:
        pytest.skip(f"the hub does not serve {model}: {result.stderr.strip()}")
    return result.stdout.strip()
