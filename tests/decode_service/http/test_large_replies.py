"""Requests whose n, prompts, max_tokens and logprobs multiply into a large reply."""

import json
from pathlib import Path

import pytest

import kvrelay
from harness.calls import http, ids, open_http, read_when_generated, user

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
MIB = 1 << 20

LARGE = {"n": 64, "max_tokens": 100, "ignore_eos": True, "temperature": 0}


def peak_growth(worker, call):
    """The result of `call`, and how far the worker's resident memory rose during it."""
    Path(f"/proc/{worker.process.pid}/clear_refs").write_text("5")  # Resets the peak.
    before = worker.memory_bytes("VmRSS")
    result = call()
    return result, worker.memory_bytes("VmHWM") - before


@pytest.fixture
def worker(fleet):
    """A worker whose KV pool is small, so that replies account for the growth of its memory."""
    return fleet.decode("--kv-memory", "2MiB", "--draft-tokens", 0)


def test_a_chat_with_many_logprobs_takes_less_memory_than_its_reply(worker):
    body = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 20, **LARGE}
    (status, text), growth = peak_growth(worker, lambda: http(worker.url + CHAT, body))
    assert status == 200, text
    rows = [choice["logprobs"]["content"] for choice in json.loads(text)["choices"]]
    assert rows == [rows[0]] * 64
    assert [len(row["top_logprobs"]) for row in rows[0]] == [20] * 100
    assert growth < len(text)


def test_live_answers_on_the_same_port_while_a_large_reply_is_built(worker):
    body = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 20, **LARGE}
    body["max_tokens"] = 200

    def read_with_probes():
        pieces = []
        with open_http(worker.url + CHAT, body) as reply:
            while piece := reply.read(MIB):
                pieces.append(piece)
                assert http(worker.url + "/live")[0] == 200
        return b"".join(pieces)

    text, growth = peak_growth(worker, read_with_probes)
    assert len(json.loads(text)["choices"]) == 64
    # The reply is larger than the sockets' buffers, and the worker never held all of it. So the
    # worker was still building it when it answered the first probes.
    assert growth < len(text) - 8 * MIB


def test_an_echo_for_many_choices_takes_less_memory_than_its_reply(worker):
    body = {"prompt": ids(200), "echo": True, "logprobs": 20, "max_tokens": 0}
    one = json.loads(http(worker.url + TEXT, body)[1])["choices"][0]
    (_, text), growth = peak_growth(worker, lambda: http(worker.url + TEXT, body | {"n": 32}))
    assert json.loads(text)["choices"] == [one | {"index": index} for index in range(32)]
    assert growth < len(text)


def test_logprobs_over_grpc_take_a_few_times_their_size_on_the_wire(fleet, worker):
    client = fleet.client(worker)
    client.generate("Hi", **LARGE)
    reply, growth = peak_growth(worker, lambda: client.generate("Hi", logprobs=20, **LARGE))
    assert [len(row.top) for choice in reply.choices for row in choice.logprobs] == [20] * 6400
    wire_bytes = 6400 * 21 * 10
    assert growth < 4 * wire_bytes


def test_a_stream_that_nobody_reads_takes_less_memory_than_its_events(worker):
    body = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 20, "stream": True}
    body |= LARGE | {"max_tokens": 200}
    events, growth = peak_growth(worker, lambda: read_when_generated(worker, CHAT, body))
    assert events.count(b'"top_logprobs"') == 64 * 200
    assert events.endswith(b"data: [DONE]\n\n")
    assert growth < len(events) / 2


def test_a_reply_past_the_limit_is_refused_before_any_work_and_may_be_streamed(fleet, worker):
    body = {"prompt": ["a"] * 8, "n": 128, "max_tokens": 2000, "logprobs": 20}
    status, text = http(worker.url + TEXT, body)
    error = json.loads(text)["error"]
    assert (status, error["param"], "16777216" in error["message"]) == (400, "max_tokens", True)

    client = fleet.client(worker)
    endless = {"max_tokens": 1 << 20, "logprobs": 20, "window": kvrelay.Window(1, 2)}
    for target in [client, client.create_session()]:
        with pytest.raises(kvrelay.InvalidArgumentError, match="reply would be too large"):
            target.generate("a", **endless)
    assert worker.metric("prompt_tokens_total") == 0
    assert next(client.stream("a", **endless)).choices[0].logprobs


def test_the_prompts_of_a_request_share_its_stop_strings(worker):
    body = {"prompt": ["a"] * 1000, "max_tokens": 1}
    assert http(worker.url + TEXT, body)[0] == 200
    body["stop"] = [f"{index:03}" * 341 for index in range(256)]
    (status, text), growth = peak_growth(worker, lambda: http(worker.url + TEXT, body))
    assert (status, len(json.loads(text)["choices"])) == (200, 1000)
    assert growth < 16 * MIB  # A copy for each prompt would be 250 MiB.
