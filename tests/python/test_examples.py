"""The examples and the manual's code, run as a user does."""

import re
import subprocess
import sys

import pytest
from workers import ROOT

pytestmark = pytest.mark.usefixtures("client")


def run(example, *arguments, stdin=""):
    command = [sys.executable, ROOT / "client/python/examples" / example, *arguments]
    return subprocess.check_output(command, input=stdin, text=True, timeout=120)


def cached(output):
    return [int(count) for count in re.findall(r"\((\d+) of \d+ tokens were cached\)", output)]


def test_chat(client, target):
    output = run("chat.py", target, stdin="What is a page?\nWhat is a fork?\n")
    assert "page" in output
    assert cached(output)[1] > 20
    assert not client.list_sessions().sessions


def test_best_of_n(client, target):
    rows = re.findall(r"^([ *]) +(-?[\d.]+) ", run("best_of_n.py", target), re.MULTILINE)
    assert len(rows) == 4
    assert [float(score) for mark, score in rows if mark == "*"] == [max(float(s) for _, s in rows)]
    assert not client.list_sessions().sessions


def test_tool_call_with_a_model_that_calls_no_tool(client, target):
    prompt, marker, answer = run("tool_call.py", target).partition("pears hold?\nA:")
    first = client.generate(prompt + marker, temperature=0, max_tokens=1).text
    assert marker and first and answer.startswith(first)


def test_save_document(client, target, tmp_path):
    document = tmp_path / "sea.txt"
    document.write_text("The sea is calm tonight. " * 60)
    first, second = (run("save_document.py", document, "What is a page?", target) for _ in "12")
    assert first.startswith("saved")
    assert second == first.replace("saved", "loaded", 1)
    assert cached(second) == [len(client.tokenize(document.read_text()))]


def test_the_manual(target, prefill_target, tmp_path):
    manual = (ROOT / "docs/python.md").read_text().partition("## transformers")[0]
    code = "".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    code = code.replace("127.0.0.1:7100", target).replace("127.0.0.1:7101", prefill_target)
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=120)
    assert (tmp_path / "ada.safetensors").exists()
