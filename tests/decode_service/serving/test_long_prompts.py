"""A prompt that cannot fit the context is refused without being tokenised to its end."""

import json
import threading

import pytest

import kvrelay
from harness.calls import GREEDY, http, user
from harness.workers import started

MIB = 1 << 20
# Just under the limit on bytes: many words, one word, and nothing but control tokens.
WORDS, WORD, CONTROL = (unit * (4_000_000 // len(unit)) for unit in ("a b ", "e", "<|im_end|>"))
HUGE = (WORDS, WORDS, WORD, CONTROL)
# The number 2049 shows that the rest was never counted.
REFUSAL = "prompt is too long: its first 2049 tokens exceed the context limit of 2048"


@pytest.fixture(scope="module")
def worker():
    with started("decode") as running:
        yield running


@pytest.fixture(scope="module")
def client(worker):
    with worker.client() as client:
        yield client


def test_four_huge_prompts_at_once_cost_little_more_than_their_text(worker, client, pool):
    before = worker.memory_bytes("VmHWM")
    calls = [pool.submit(client.generate, text) for text in HUGE]
    for call in calls:
        assert REFUSAL in str(call.exception())
    assert worker.memory_bytes("VmHWM") - before < 200 * MIB


def test_another_request_is_served_while_four_huge_prompts_are_refused(client, alone, pool):
    done = threading.Event()
    refusals = [[] for _ in range(4)]

    def keep_sending(text, errors):
        while not done.is_set():
            with pytest.raises(kvrelay.InvalidArgumentError) as refusal:
                client.generate(text)
            errors.append(str(refusal.value))

    expected = alone.generate("What is a page?", **GREEDY).choices
    senders = [pool.submit(keep_sending, *each) for each in zip(HUGE, refusals, strict=True)]
    try:
        # The loop ends only after each sender has had two refusals, so the requests overlap.
        while min(map(len, refusals)) < 2 and not any(sender.done() for sender in senders):
            assert client.generate("What is a page?", **GREEDY).choices == expected
    finally:
        done.set()
    for sender in senders:
        sender.result()
    assert all(REFUSAL in error for errors in refusals for error in errors)


@pytest.mark.parametrize("prompt", [user(WORDS), user(CONTROL), ["a b " * 500] * 2000])
def test_chats_and_parts_are_refused_early_too(client, prompt):
    with pytest.raises(kvrelay.InvalidArgumentError, match=REFUSAL):
        client.generate(prompt)


@pytest.mark.parametrize("prompt", [WORDS, user(WORDS)], ids=["text", "chat"])
def test_a_turn_of_a_session_is_refused_early(client, prompt):
    with pytest.raises(kvrelay.InvalidArgumentError, match=REFUSAL):
        client.create_session().generate(prompt)


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/completions", {"prompt": WORDS}), ("/v1/chat/completions", {"messages": user(WORDS)})],
)
def test_a_prompt_over_http_is_refused_early(worker, path, body):
    status, text = http(worker.url + path, body)
    assert (status, REFUSAL in text) == (400, True)


def test_a_text_too_long_to_embed_is_refused_early(client):
    with pytest.raises(kvrelay.InvalidArgumentError, match="has more than"):
        client.embed(WORDS)


def test_tokenising_and_a_window_take_more_than_the_context(worker, client):
    text = "a b " * 1100
    count = json.loads(http(f"{worker.url}/tokenize", {"prompt": text})[1])["count"]
    assert count == len(client.tokenize(text)) > 2048
    answer = client.generate(text, max_tokens=1, window=kvrelay.Window(1, 2))
    assert answer.usage.prompt_tokens == count
