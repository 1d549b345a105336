"""The examples and the manual's code, run as a user does."""

import os
import re
import sys

import pytest

from harness.paths import BIN, ROOT, TINY
from harness.processes import output_of

pytestmark = pytest.mark.usefixtures("client")


def run_example(name, *arguments, stdin=""):
    return output_of(
        sys.executable, ROOT / "client/python/examples" / name, *arguments, stdin=stdin
    )


def cached(output):
    return [int(count) for count in re.findall(r"\((\d+) of \d+ tokens were cached\)", output)]


def test_the_chat_example_reuses_its_earlier_turns(client, target):
    output = run_example("chat.py", target, stdin="What is a page?\nWhat is a fork?\n")
    assert "page" in output
    assert cached(output)[1] > 20
    assert not client.list_sessions().sessions


def test_the_best_of_n_example_marks_the_highest_score(client, target):
    rows = re.findall(r"^([ *]) +(-?[\d.]+) ", run_example("best_of_n.py", target), re.MULTILINE)
    assert len(rows) == 4
    assert [float(score) for mark, score in rows if mark == "*"] == [max(float(s) for _, s in rows)]
    assert not client.list_sessions().sessions


def test_the_tool_call_example_prints_the_answer_of_a_model_that_calls_no_tool(client, target):
    prompt, marker, answer = run_example("tool_call.py", target).partition("pears hold?\nA:")
    first = client.generate(prompt + marker, temperature=0, max_tokens=1).text
    assert marker and first and answer.startswith(first)


def test_the_tool_loop_example_runs_the_call_that_it_requires(target):
    output = run_example("tool_loop.py", target)
    assert re.match(r'temperature\(\{\s*"city"\s*:\s*"(Oslo"\s*\}\) = 4|Rome"\s*\}\) = 19)', output)


def test_the_save_document_example_loads_what_its_first_run_saved(client, target, tmp_path):
    document = tmp_path / "sea.txt"
    document.write_text("The sea is calm tonight. " * 60)
    first, second = (
        run_example("save_document.py", document, "What is a page?", target) for _ in "12"
    )
    assert first.startswith("saved")
    assert second == first.replace("saved", "loaded", 1)
    assert cached(second) == [len(client.tokenize(document.read_text()))]


def test_the_code_of_the_manual_runs(target, prefill_target, tmp_path):
    manual = (ROOT / "docs/python.md").read_text().partition("## transformers")[0]
    code = "".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    code = code.replace("127.0.0.1:7100", target).replace("127.0.0.1:7101", prefill_target)
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(TINY))
    path = f"{BIN}:{os.environ['PATH']}"
    output_of(sys.executable, "-c", code, cwd=tmp_path, env={"PATH": path})
    assert (tmp_path / "ada.safetensors").exists()
