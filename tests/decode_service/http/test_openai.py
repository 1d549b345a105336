"""The OpenAI routes, through the official package and as raw HTTP."""

import json
import math
import shutil
import signal
import socket

import openai
import pytest

from harness.calls import http, ids, post_json, user
from harness.paths import TINY
from harness.workers import started

# The package calls its completions route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

EXACT = {"model": "tiny", "temperature": 0, "max_tokens": 6, "extra_body": {"ignore_eos": True}}
CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"


@pytest.fixture(scope="module")
def api(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def post(served):
    return lambda path, **body: post_json(served.url + path, **body)


def events(url, **body):
    status, text = http(url, {"stream": True, **body})
    assert status == 200, text
    *lines, last = [line.removeprefix("data: ") for line in text.split("\n\n") if line]
    assert last == "[DONE]"
    return [json.loads(line) for line in lines]


@pytest.mark.sanitized
def test_both_routes_give_grpcs_answer_whole_and_streamed(api, served):
    with served.client() as client:
        options = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
        text = client.generate("A KV cache", **options).text
        reply = client.generate(user("What is a page?"), **options).text
    assert api.completions.create(prompt="A KV cache", **EXACT).choices[0].text == text
    stream = api.completions.create(prompt=["A KV cache"], stream=True, **EXACT)
    assert "".join(chunk.choices[0].text for chunk in stream) == text

    whole = api.chat.completions.create(messages=user("What is a page?"), **EXACT)
    assert (whole.object, whole.choices[0].message.content) == ("chat.completion", reply)
    chunks = list(
        api.chat.completions.create(messages=user("What is a page?"), stream=True, **EXACT)
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == reply
    # The role comes with the first token, and not before it.
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * 5


def test_the_list_of_models_has_the_served_name_and_no_other_is_found(api):
    assert [(model.id, model.root) for model in api.models.list()] == [("tiny", str(TINY))]
    assert api.models.retrieve("tiny").max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match="served-model-name") as caught:
        api.completions.create(model="gpt-4", prompt="a")
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def test_tokenize_counts_as_a_request_does_and_detokenize_undoes_it(post, api):
    text = "Ünïcode, and <|im_end|>"
    tokenized = post("/tokenize", prompt=text)
    assert tokenized["count"] == len(tokenized["tokens"]) > 0
    assert post("/detokenize", tokens=tokenized["tokens"]) == {"prompt": text}
    usage = api.chat.completions.create(messages=user("Hi"), **EXACT).usage
    assert post("/tokenize", messages=user("Hi"))["count"] == usage.prompt_tokens


@pytest.mark.sanitized
def test_a_batch_of_prompts_is_indexed_prompt_by_prompt(api):
    prompts = [ids(5), ids(40, 300)]
    answer = api.completions.create(prompt=prompts, n=2, **EXACT)
    alone = [api.completions.create(prompt=each, **EXACT).choices[0].text for each in prompts]
    assert [(c.index, c.text) for c in answer.choices] == list(
        enumerate(sorted(alone * 2, key=alone.index))
    )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (45, 24)


@pytest.mark.sanitized
def test_a_stop_string_is_cut_and_never_streamed(api):
    text = api.completions.create(prompt="A KV cache", **EXACT | {"max_tokens": 20}).choices[0].text
    stop = text[12:19]
    for form in [stop, ["never", stop]]:
        options = EXACT | {"max_tokens": 20, "stop": form}
        chunks = list(api.completions.create(prompt="A KV cache", stream=True, **options))
        assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
        assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.sanitized
def test_echo_scores_every_prompt_token_as_generating_it_would_even_after_a_cache_hit(post):
    prompt = ids(70, 500)
    post(TEXT, prompt=prompt, max_tokens=1)
    choice = post(TEXT, prompt=prompt, max_tokens=1, echo=True, logprobs=2)["choices"][0]
    scores = choice["logprobs"]
    assert {len(column) for column in scores.values()} == {71}
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    for index in [1, 16, 33, 69]:
        forced = {"logit_bias": {prompt[index]: 100}, "temperature": 0, "ignore_eos": True}
        step = post(TEXT, prompt=prompt[:index], max_tokens=1, logprobs=2, **forced)
        for column in ["tokens", "token_logprobs", "top_logprobs"]:
            assert step["choices"][0]["logprobs"][column] == [scores[column][index]]

    alone = post(TEXT, prompt=prompt, max_tokens=0, echo=True, logprobs=2, n=2)
    assert alone["usage"]["completion_tokens"] == 0
    for each in alone["choices"]:
        assert each["logprobs"]["token_logprobs"] == scores["token_logprobs"][:70]
        assert (choice["text"].startswith(each["text"]), each["finish_reason"]) == (True, "length")


def test_scores_do_not_depend_on_the_batch_or_on_preemption(post):
    body = {"prompt": [ids(60, 50 * i) for i in range(1, 7)], "echo": True, "logprobs": 1}
    body |= {"temperature": 0, "max_tokens": 60, "ignore_eos": True}
    flags = ["--max-batch", "5", "--max-requests", "6", "--page-size", "4", "--kv-memory", "200KiB"]
    with started("decode", *flags) as worker:
        assert (
            json.loads(http(worker.url + TEXT, body)[1])["choices"] == post(TEXT, **body)["choices"]
        )
        assert worker.metric("preemptions_total") > 0
        status, text = http(worker.url + TEXT, {"prompt": ["a"] * 7})
    assert (status, "--max-requests" in text) == (400, True)


def test_offsets_count_characters_and_parts_of_one_are_spelled_as_bytes(post):
    choice = post(TEXT, prompt="a<|im_end|> 🌹 page", max_tokens=0, echo=True, logprobs=0)[
        "choices"
    ][0]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert r"bytes:\x8c" in tokens
    assert choice["text"][offsets[-1] :] == tokens[-1]
    assert post(TEXT, prompt=[10], max_tokens=0, echo=True, logprobs=0)["choices"][0]["logprobs"][
        "token_logprobs"
    ] == [None]


def test_chat_logprobs_spell_the_answer_and_rank_the_greedy_token_first(api):
    choice = api.chat.completions.create(
        messages=user("Hi"), logprobs=True, top_logprobs=3, **EXACT
    ).choices[0]
    entries = choice.logprobs.content
    assert (
        bytes(byte for entry in entries for byte in entry.bytes)
        .decode()
        .startswith(choice.message.content[:4])
    )
    assert [(len(e.top_logprobs), e.top_logprobs[0].logprob) for e in entries] == [
        (3, e.logprob) for e in entries
    ]


REFUSED = [
    # Ids outside the vocabulary
    (TEXT, {"prompt": [-1]}, "prompt"),
    (TEXT, {"prompt": [[5], [1024]]}, "prompt"),
    (TEXT, {"logit_bias": {"1024": 1}}, "logit_bias"),
    (TEXT, {"logit_bias": {"-1": 1}}, "logit_bias"),
    (TEXT, {"stop_token_ids": [1024]}, "stop_token_ids"),
    ("/detokenize", {"tokens": [-1]}, "tokens"),
    # Messages that cannot be rendered
    (CHAT, {"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "messages"),
    (CHAT, {"messages": [{"content": "x"}]}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    # Options that would otherwise be ignored
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
    (TEXT, {"suffix": "end"}, "suffix"),
    (TEXT, {"best_of": 3}, "best_of"),
    (TEXT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
    (CHAT, {"response_format": {"json_schema": {"name": "a"}}}, "response_format"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions"),
    (CHAT, {"function_call": {"name": "f"}}, "function_call"),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"echo": True}, "echo"),
    (TEXT, {"continue_final_message": True}, "continue_final_message"),
    (TEXT, {"truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
    ("/tokenize", {"messages": user("a"), "chat_template": "x"}, "chat_template"),
    # Values of the wrong size or type
    (TEXT, {"prompt": ids(2048), "stream": True}, "prompt"),
    (CHAT, {"messages": user("page " * 3000), "stream": True}, "messages"),
    (TEXT, {"prompt": ""}, "prompt"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": ["a"] * 600, "n": 2}, "prompt"),
    (TEXT, {"prompt": ids(2000), "echo": True, "logprobs": 20, "n": 64}, "echo"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages"),
    (TEXT, {"max_tokens": 0}, "max_tokens"),
    (TEXT, {"max_tokens": 2**40}, "max_tokens"),
    (TEXT, {"temperature": "1"}, "temperature"),
    (TEXT, {"temperature": 1e300}, "temperature"),
    (TEXT, {"top_p": -0.1}, "top_p"),
    (TEXT, {"n": 0}, "n"),
    (TEXT, {"logprobs": 21}, "logprobs"),
    (TEXT, {"stop": [1]}, "stop"),
    (TEXT, {"prompt": ["a", "b"], "stop": ["x"] * 257}, "stop"),
    (TEXT, {"prompt": ["a", "b"], "stop": "x" * 1025}, "stop"),
    (TEXT, {"seed": 0.5}, "seed"),
]


@pytest.mark.sanitized
@pytest.mark.parametrize(("path", "fields", "param"), REFUSED)
def test_what_cannot_be_honoured_is_a_400_that_names_the_field(served, path, fields, param):
    base = {TEXT: {"prompt": "a"}, CHAT: {"messages": user("a")}}.get(path, {})
    status, text = http(served.url + path, base | fields)
    error = json.loads(text)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param), error


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (TEXT, b'{"prompt": ', 400, "not valid JSON"),
        (TEXT, b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (TEXT, b"[]", 400, "JSON object"),
        (TEXT, b"[" * 100_000, 400, "nests"),
        (TEXT, {str(key): 0 for key in range(2000)}, 400, "members"),
        (TEXT, b" " * (17 << 20), 413, "16"),
        (TEXT, None, 405, "POST"),
        ("/v1/embeddings", {}, 404, "/v1/embeddings"),
    ],
    ids=range(8),
)
def test_a_bad_request_has_its_own_status(served, path, body, status, cause):
    actual, text = http(served.url + path, body)
    assert actual == status
    assert cause in json.loads(text)["error"]["message"]


def test_choices_differ_a_seed_repeats_them_and_no_seed_does_not(post):
    def texts(**seed):
        answer = post(TEXT, prompt="A", n=4, temperature=5, ignore_eos=True, **seed)
        return [choice["text"] for choice in answer["choices"]]

    assert len(set(texts(seed=7))) == 4
    assert texts(seed=7) == texts(seed=7) != texts(seed=-7)
    assert texts() != texts()
    batch = post(TEXT, prompt=["A"] * 4, temperature=5, ignore_eos=True)["choices"]
    assert len({choice["text"] for choice in batch}) == 4


def test_zero_is_a_value(post):
    def count(**options):
        return len(
            {
                post(TEXT, prompt=ids(3), ignore_eos=True, **options)["choices"][0]["text"]
                for _ in range(6)
            }
        )

    assert (count(temperature=0), count(seed=0)) == (1, 1)
    assert count() > 1


def test_logprobs_are_finite_whatever_the_filters(post):
    scores = post(TEXT, prompt="A", top_k=1, logprobs=5, max_tokens=3)["choices"][0]["logprobs"]
    assert {len(top) for top in scores["top_logprobs"]} == {5}
    assert all(math.isfinite(value) for top in scores["top_logprobs"] for value in top.values())


def test_only_the_repetition_penalty_counts_the_prompt(post):
    def first(prompt, **options):
        return post(TEXT, prompt=prompt, temperature=0, max_tokens=1, **options)["choices"][0][
            "text"
        ]

    prompt = post("/tokenize", prompt="A KV cache")["tokens"]
    # A prompt that holds the token that will follow it.
    prompt = post("/tokenize", prompt=first(prompt))["tokens"] * 8 + prompt
    assert first(prompt, presence_penalty=2, frequency_penalty=2) == first(prompt)
    assert first(prompt, repetition_penalty=100) != first(prompt)


def test_parts_nulls_and_a_replayed_tool_call_reach_the_template(tmp_path):
    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages | tojson }}{{ tools | tojson }}")
    call = {
        "id": "c",
        "type": "function",
        "function": {"name": "f", "arguments": '{"z": 1, "a": 2}'},
    }
    tools = [{"type": "function", "function": {"name": "f"}}]
    messages = [
        {
            "role": "developer",
            "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}],
        },
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "3"},
    ]
    body = {"messages": messages, "tools": tools, "tool_choice": "none"}
    with started("decode", model=tmp_path) as worker:
        tokens = json.loads(http(f"{worker.url}/tokenize", body)[1])["tokens"]
        prompt = json.loads(http(f"{worker.url}/detokenize", {"tokens": tokens})[1])["prompt"]
        nulls = dict.fromkeys(["stop", "max_tokens", "logprobs", "seed", "n", "functions"])
        assert http(worker.url + CHAT, body | nulls | {"max_completion_tokens": 1})[0] == 200
    call["function"]["arguments"] = {"z": 1, "a": 2}
    expected = [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "3", "tool_call_id": "c"},
    ]
    assert prompt == json.dumps(expected) + json.dumps(tools)


def test_limits_on_the_output_hold(post):
    def count(path, **body):
        return post(path, ignore_eos=True, **body)["usage"]["completion_tokens"]

    assert count(CHAT, messages=user("a"), max_completion_tokens=3, max_tokens=9) == 3
    assert count(CHAT, messages=user("a"), max_tokens=9) == 9
    assert count(TEXT, prompt="a") == 16


@pytest.mark.sanitized
def test_a_stream_ends_each_choice_once_and_gives_usage_only_if_asked(served):
    body = {"n": 2, "max_tokens": 3, "ignore_eos": True}
    plain = events(served.url + TEXT, prompt=ids(50, 700), **body)
    assert all(len(chunk["choices"]) == 1 and "usage" not in chunk for chunk in plain)
    ends = [
        (c["index"], c["finish_reason"])
        for chunk in plain
        for c in chunk["choices"]
        if c["finish_reason"]
    ]
    assert ends == [(0, "length"), (1, "length")]

    body["stream_options"] = {"include_usage": True}
    *chunks, cold = events(served.url + TEXT, prompt=ids(50, 800), **body)
    assert [chunk["usage"] for chunk in chunks] == [None] * 6
    assert (cold["choices"], cold["kvrelay"]["remote_tokens"]) == ([], 49)
    usage = {"prompt_tokens": 50, "completion_tokens": 6, "total_tokens": 56}
    assert cold["usage"] == usage | {"prompt_tokens_details": {"cached_tokens": 0}}

    body["stream_options"]["continuous_usage_stats"] = True
    warm = events(served.url + TEXT, prompt=ids(50, 800), **body)
    assert [chunk["usage"]["completion_tokens"] for chunk in warm] == [2, 2, 4, 4, 6, 6, 6]
    assert warm[-1]["usage"]["prompt_tokens_details"] == {"cached_tokens": 48}


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("stop", "error"), [(signal.SIGINT, "shutting down"), (signal.SIGKILL, "")]
)
def test_a_worker_that_stops_in_mid_stream_is_an_error_and_no_finish(stop, error):
    with started("decode") as worker:
        client = openai.OpenAI(base_url=f"{worker.url}/v1", api_key="none")
        options = {"model": "", "n": 64, "max_tokens": 2000, "extra_body": {"ignore_eos": True}}
        with pytest.raises(Exception, match=error or "closed|reset|onnection"):
            for count, chunk in enumerate(
                client.completions.create(prompt="a", stream=True, **options)
            ):
                assert chunk.choices[0].finish_reason is None
                if count == 5:
                    worker.send(stop)


def raw(url, data):
    host, port = url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read().decode()


@pytest.mark.sanitized
def test_pipelining_old_clients_and_garbage(served):
    body = json.dumps({"prompt": "a", "max_tokens": 2, "stream": True})
    headers = f"Expect: 100-continue\r\nContent-Length: {len(body)}"
    request = f"POST {TEXT} HTTP/1.%d\r\n{headers}\r\n\r\n{body}"
    answers = raw(
        served.url, (request % 1 + "HEAD /health HTTP/1.1\r\n\r\n" + request % 0).encode()
    )
    assert (answers.count(" 200 OK"), answers.count("[DONE]"), answers.count("chunked")) == (
        3,
        2,
        1,
    )
    assert answers.startswith("HTTP/1.1 100 Continue")
    assert "ok\n" not in answers
    assert raw(served.url, b"\x16\x03\x01 hello\r\n\r\n").startswith("HTTP/1.1 400")
