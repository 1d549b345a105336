"""Speculative decoding in a worker, and the flags that choose it."""

import json
import shutil

import pytest

from harness.calls import ids
from harness.paths import DATA, ROOT, TINY
from harness.workers import run_worker, started

OPTIONS = {"temperature": 0, "max_tokens": 300, "ignore_eos": True}


def generate(*flags):
    """The tokens, and how many drafts were verified and accepted."""
    with started("decode", *flags) as worker, worker.client() as client:
        tokens = client.generate(ids(5), **OPTIONS).choices[0].token_ids
        return (
            tokens,
            worker.metric("draft_tokens_total"),
            worker.metric("accepted_draft_tokens_total"),
        )


def test_a_worker_drafts_unless_told_not_to_and_gives_the_same_tokens():
    plain, *counts = generate("--draft-tokens", "0")
    assert counts == [0, 0]
    tokens, drafted, accepted = generate()
    assert tokens == plain
    assert drafted >= accepted > 0
    assert generate("--draft-model", TINY)[0] == plain


def refusal(*flags):
    result = run_worker("decode", *flags)
    assert result.returncode != 0
    return result.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--draft-model", DATA / "models/llama"], "the same vocabulary"),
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
