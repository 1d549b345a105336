import json
import re
import shutil
import subprocess

import pytest
from workers import BIN, ROOT, TINY, http, ids, started

import kvrelay

OPTIONS = {"temperature": 0, "max_tokens": 300, "ignore_eos": True}


def generate(*flags):
    """The tokens, and how many drafts were verified and accepted."""
    with started("decode", *flags) as worker, kvrelay.Client(worker.grpc, timeout=60) as client:
        tokens = client.generate(ids(5), **OPTIONS).choices[0].token_ids
        metrics = http(f"{worker.url}/metrics")[1]
    counts = dict(re.findall(r"^kvrelay_(\w*draft)_tokens_total (\S+)", metrics, re.M))
    return tokens, float(counts["draft"]), float(counts["accepted_draft"])


def test_a_worker_drafts_unless_told_not_to_and_gives_the_same_tokens():
    plain, *counts = generate("--draft-tokens", "0")
    assert counts == [0, 0]
    tokens, drafted, accepted = generate()
    assert tokens == plain
    assert drafted >= accepted > 0
    assert generate("--draft-model", TINY)[0] == plain


def refusal(*flags):
    command = [BIN / "kvrelay-decode", "--model", TINY, "--listen", "127.0.0.1:0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    return result.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--draft-model", ROOT / "tests/data/models/llama"], "the same vocabulary"),
        (["--draft-model", ROOT / "no/such/folder"], "--draft-model: "),
        (["--draft-model", TINY, "--draft-tokens", "0"], "--draft-tokens"),
        (["--draft-tokens", "32"], "31"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, words):
    assert words in refusal(*flags)


def test_a_draft_model_whose_ids_mean_other_tokens_is_refused(tmp_path):
    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    words = sorted(vocab, key=vocab.get)[-100:]
    vocab.update(zip(words, [vocab[word] for word in reversed(words)], strict=True))
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "100 of 1024 ids another text" in refusal("--draft-model", tmp_path)
