"""Requests without a session."""

import dataclasses
import socket
import sys

import numpy as np
import pytest

import kvrelay
from harness.calls import GREEDY, ids, user
from harness.processes import eventually, output_of
from kvrelay._proto import message_class

QUESTION = user("What is a page?")


def test_a_chat_its_text_and_its_ids_give_one_answer(client):
    tokens = client.tokenize(QUESTION)
    reply = client.generate(QUESTION, temperature=0)
    assert "page" in reply.text
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.prompt_tokens == len(tokens)
    for prompt in (tokens, np.array(tokens), client.detokenize(tokens)):
        assert client.generate(prompt, temperature=0).choices == reply.choices
    assert len(client.tokenize(QUESTION, add_generation_prompt=False)) < len(tokens)


@pytest.mark.sanitized
def test_the_pieces_of_a_stream_add_up_to_the_reply(client):
    options = {"n": 3, "seed": 5, "temperature": 3, "max_tokens": 20, "logprobs": 2}
    reply = client.generate(QUESTION, **options)
    pieces = list(client.stream(QUESTION, **options))
    assert len({choice.text for choice in reply.choices}) == 3
    for choice in reply.choices:
        parts = [part for piece in pieces for part in piece.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [row for part in parts for row in part.logprobs] == choice.logprobs
        assert [len(row.top) for row in choice.logprobs] == [2] * len(choice.token_ids)
    assert "".join(piece.text for piece in pieces) == reply.text
    assert reply.seed == 5


@pytest.mark.sanitized
def test_stops_and_biases_reach_the_worker(client):
    whole = client.generate(QUESTION, **GREEDY)
    word = whole.text.split()[3]
    assert client.generate(QUESTION, **GREEDY, stop=word).text == whole.text.partition(word)[0]
    stopped = client.generate(QUESTION, **GREEDY, stop_token_sequences=[whole.token_ids[2:4]])
    assert stopped.token_ids == whole.token_ids[:4]
    assert client.generate(QUESTION, **GREEDY, logit_bias={77: 100}).token_ids == [77] * 12


def test_every_field_of_a_request_has_an_option():
    fields = {
        field
        for name in ("GenerateRequest", "Sampling", "Stopping")
        for field in message_class(name).DESCRIPTOR.fields_by_name
    }
    elsewhere = {
        "resume",
        "session_revision",
        "text",
        "token_ids",
        "chat",
        "parts",
        "sampling",
        "stopping",
        "session_id",
        "resend",
    }
    forms = set(message_class("StructuredOutput").DESCRIPTOR.fields_by_name)
    fields = (fields | forms | {"choices"}) - {"structured_output", "choice"}
    assert fields - elsewhere <= kvrelay.GenerateOptions.__optional_keys__


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (kvrelay.Usage, "Usage"),
        (kvrelay.Timing, "Timing"),
        (kvrelay.ModelInfo, "GetModelInfoResponse"),
        (kvrelay.Placement, "Placement"),
        (kvrelay.CacheStats, "GetCacheStatsResponse"),
        (kvrelay.SessionInfo, "Session"),
        (kvrelay.SessionTotals, "SessionTotals"),
    ],
)
def test_a_result_has_the_fields_of_its_message(result, message):
    names = {field.name for field in dataclasses.fields(result)}
    assert names == set(message_class(message).DESCRIPTOR.fields_by_name)


@pytest.mark.sanitized
def test_a_prompt_may_mix_text_ids_and_embeddings(client):
    tokens = client.tokenize(QUESTION)
    parts = [client.detokenize(tokens[:1]), client.embed(tokens[1:6]), tokens[6:]]
    expected = client.generate(tokens, **GREEDY, logprobs=1).choices
    assert client.generate(parts, **GREEDY, logprobs=1).choices == expected
    assert client.generate(client.embed(tokens), **GREEDY, logprobs=1).choices == expected


def test_a_reply_may_pass_the_default_limit_of_grpc(client):
    embeddings = client.embed(ids(9000))
    assert embeddings.shape == (9000, client.model_info().hidden_size)
    assert embeddings.nbytes > 4 << 20


def test_a_window_lets_a_prompt_pass_the_context_limit(client):
    prompt = ids(client.model_info().max_context + 50)
    with pytest.raises(kvrelay.InvalidArgumentError, match="context"):
        client.generate(prompt, **GREEDY)
    assert len(client.generate(prompt, **GREEDY, window=kvrelay.Window(1, 4)).token_ids) == 12


@pytest.mark.sanitized
def test_dropping_a_stream_ends_its_work(client):
    before = client.cache_stats().generated_tokens
    for _ in client.stream("A", n=32, max_tokens=2000, ignore_eos=True):
        break
    eventually(lambda: client.cache_stats().running_requests == 0)
    assert client.cache_stats().generated_tokens - before < 32 * 2000


def test_model_info_is_in_plain_values(client, prefill_target):
    info = client.model_info()
    assert (info.num_layers, info.num_kv_heads, info.kv_dtype) == (3, 2, "bf16")
    assert info.prefill_workers == [prefill_target]
    assert info.weight_bytes >= 2 * info.num_parameters and info.load_seconds > 0
    [part] = info.placement
    assert part == kvrelay.Placement(part.device, 0, 3, info.weight_bytes, offloaded=False)
    assert info.fingerprint["architecture"].startswith("llama")


def test_an_error_keeps_the_message_of_the_worker(client):
    with pytest.raises(kvrelay.InvalidArgumentError, match="^top_p"):
        client.generate("A", top_p=7)
    with pytest.raises(kvrelay.InvalidArgumentError, match="^top_p"):
        next(client.stream("A", top_p=7))


def test_what_would_be_ignored_or_misread_is_refused(client):
    with pytest.raises(TypeError, match="max_new_tokens"):
        client.generate("A", max_new_tokens=1)
    with pytest.raises(kvrelay.InvalidArgumentError, match="add_generation_prompt"):
        client.generate("A", add_generation_prompt=True)
    with pytest.raises(kvrelay.InvalidArgumentError, match="batch dimension"):
        client.generate(np.array([ids(128)]))
    with pytest.raises(TypeError, match="dict"):
        client.generate(QUESTION[0])


def test_a_missing_worker_is_unavailable_and_a_silent_one_times_out():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port.getsockname()[1]}"
        with kvrelay.Client(address) as client, pytest.raises(kvrelay.UnavailableError):
            client.model_info()
        port.listen()
        with pytest.raises(kvrelay.DeadlineExceededError):
            kvrelay.Client(address, timeout=0.2).model_info()


def test_a_proxy_in_the_environment_is_not_used(target):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        code = f"import kvrelay; kvrelay.Client({target!r}, timeout=20).model_info()"
        environment = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], proxy)
        output_of(
            sys.executable, "-c", code, env=environment | {"no_proxy": None, "no_grpc_proxy": None}
        )
