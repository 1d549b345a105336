"""Replies that grow past what a worker holds for one caller. Each takes hundreds of MiB."""

import json
import shutil

import pytest

import kvrelay
from harness.calls import http, read_when_generated, user
from harness.paths import TINY
from harness.workers import started

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
MIB = 1 << 20


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """A worker whose token 0 has 256 KiB of text, so that it reaches limits in few steps."""
    model = tmp_path_factory.mktemp("wordy")
    shutil.copytree(TINY, model, dirs_exist_ok=True)
    for file in model.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<|endoftext|>", "x" * (MIB // 4)))
    with started("decode", "--draft-tokens", 0, model=model) as running:
        yield running


def test_an_open_ended_reply_fails_when_it_reaches_the_limit(wordy):
    body = {"messages": user("Hi"), "logit_bias": {0: 100}, "skip_special_tokens": False}
    status, text = http(wordy.url + CHAT, body)
    assert (status, "reply would be too large" in text[:200]) == (400, True)
    with wordy.client() as client:
        session = client.create_session()
        with pytest.raises(kvrelay.InvalidArgumentError, match="reply would be too large"):
            session.generate("Hi", logit_bias={0: 100}, keep_special_tokens=True)
        assert session.contents().token_ids == []


def test_a_reply_that_passes_the_limit_with_its_last_tokens_is_only_an_error(wordy):
    body = {"prompt": "Hi", "logit_bias": {0: 100}, "skip_special_tokens": False}
    status, text = http(wordy.url + TEXT, {**body, "max_tokens": 41, "n": 25})
    assert (status, "reply would be too large" in text[:200]) == (400, True)


def test_a_reader_that_falls_too_far_behind_gets_what_was_held_and_then_an_error(wordy):
    # When the engine has finished, up to 1,024 steps may have yet to become text. Without drafts,
    # a step is one token.
    forced = {"logit_bias": {0: 100}, "max_tokens": 2000}
    body = {"prompt": "Hi", "skip_special_tokens": False, "stream": True, **forced}
    *events, last = read_when_generated(wordy, TEXT, body).strip().split(b"\n\n")
    assert 256 <= len(events) < 1000
    assert "behind the stream" in json.loads(last.removeprefix(b"data: "))["error"]["message"]

    with wordy.client() as client:
        stream = client.stream("Hi", keep_special_tokens=True, **forced)
        next(stream)
        wordy.await_no_requests()
        with pytest.raises(kvrelay.ResourceExhaustedError, match="behind the stream"):
            for _ in stream:
                pass
