"""A stream that breaks goes on at another worker, and comes to what an unbroken one does."""

import json
import re

import pytest

from harness.calls import http, ids, open_http, user
from harness.workers import started

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESUMABLE = {"stream": True, "resumable": True, "max_tokens": 5, "ignore_eos": True}


@pytest.fixture(scope="module")
def other():
    with started("decode", "--served-model-name", "tiny") as worker:
        yield worker


def stream(worker, path, body, received=()):
    """The id and the data of each event that follows those received."""
    status, text = http(worker.url + path, {**body, "resume": [id for id, _ in received]})
    assert status == 200, text
    return re.findall(r"id: (.*)\ndata: (.*)\n\n", text)


def by_choice(events):
    """Each choice's chunks and the token counts: all that workers and batching do not change."""
    assert events[-1][1] == "[DONE]"
    assert [int(re.match(r"\d+", id)[0]) for id, _ in events] == list(range(len(events)))
    chunks = {}
    for chunk in (json.loads(data) for _, data in events[:-1]):
        for choice in chunk["choices"]:
            chunks.setdefault(choice["index"], []).append((chunk["id"], chunk["created"], choice))
        if usage := chunk.get("usage"):
            chunks["usage"] = (usage["prompt_tokens"], usage["completion_tokens"])
    return chunks


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (TEXT, {"prompt": "A page", "stream_options": {"include_usage": True}}),
        (TEXT, {"prompt": "A page", "echo": True, "logprobs": 2, "seed": 2**64 - 1}),
        (TEXT, {"prompt": [ids(40), ids(3), ids(3)], "n": 2, "echo": True, "logprobs": 0}),
        (CHAT, {"messages": user("Hi"), "n": 2, "logprobs": True, "top_logprobs": 2}),
    ],
)
def test_a_stream_resumes_after_any_of_its_events(served, other, path, fields):
    body = {**RESUMABLE, **fields}
    whole = stream(served, path, body)
    for cut in range(1, len(whole) + 1):
        rest = stream(other, path, body, whole[:cut])
        assert by_choice(whole[:cut] + rest) == by_choice(whole), cut


def test_text_that_a_stop_string_holds_back_survives_any_cut(served, other):
    body = {**RESUMABLE, "prompt": "A page", "temperature": 0, "max_tokens": 8}
    texts = [json.loads(data)["choices"][0]["text"] for _, data in stream(served, TEXT, body)[:-1]]
    body["stop"] = ["".join(texts[1:3]) + "\0", "".join(texts[4:7])]
    whole = stream(served, TEXT, body)
    assert '"finish_reason":"stop"' in whole[-2][1]
    assert '"text":""' in whole[2][1]
    for cut in range(1, len(whole)):
        assert whole[:cut] + stream(other, TEXT, body, whole[:cut]) == whole


def test_the_stream_of_a_killed_worker_goes_on_at_another(fleet, other):
    doomed = fleet.decode("--served-model-name", "tiny")
    body = {**RESUMABLE, "prompt": "A page", "max_tokens": 300, "n": 4, "seed": 3}
    with open_http(doomed.url + TEXT, body) as response:
        text = b"".join(response.readline() for _ in range(30)).decode()
        doomed.stop()
    received = re.findall(r"id: (.*)\ndata: (.*)\n\n", text)
    assert received
    joined = by_choice(received + stream(other, TEXT, body, received))
    for index, chunks in by_choice(stream(other, TEXT, body)).items():
        assert [each[2] for each in joined[index]] == [each[2] for each in chunks]


def test_only_a_stream_that_asks_for_them_has_ids(other):
    text = http(other.url + TEXT, {**RESUMABLE, "prompt": "a", "resumable": False})[1]
    assert all(event.startswith("data: ") for event in text.split("\n\n")[:-1])


def test_ids_that_are_not_of_this_stream_are_refused(other):
    body = {**RESUMABLE, "prompt": "A page", "seed": 1}
    good = [id for id, _ in stream(other, TEXT, body)]
    for change in [
        {"resume": "0"},
        {"resume": [0]},
        {"resume": good[1:]},
        {"resume": [good[0], good[2]]},
        {"resume": [good[0], "1,0.-4"]},
        {"resume": [good[0], "1,0.99999999999"]},
        {"resume": [good[0], "1,0.999999"]},
        {"resume": [good[0], "1,7.5"]},
        {"resume": [good[0], "1,0.5!"]},
        {"resume": [good[0], "1,0.5,0.6"]},
        {"resume": [good[0], "1,0"]},
        {"resume": [good[0], "1"]},
        {"resume": [good[0] + "\r\nSet-Cookie: a"]},
        {"resume": [*good, str(len(good))]},
        {"resume": good[:4], "max_tokens": 2},
        {"resume": good[:2], "seed": 2},
        {"resume": good[:2], "resumable": False},
        {"stream": False},
        {"echo": True, "max_tokens": 0},
    ]:
        status, text = http(other.url + TEXT, {**body, **change})
        assert status == 400, change
        assert re.search("resum|request_id", json.loads(text)["error"]["message"]), change


def test_a_resume_of_too_many_tokens_is_refused_with_the_limit(served):
    ids = ["0" + ",0" * 300_000 + ";1;1;0;x"]
    body = {"prompt": "a", "stream": True, "resumable": True, "resume": ids}
    status, text = http(served.url + "/v1/completions", body)[:2]
    assert status == 400 and "more than 262144 tokens" in text
