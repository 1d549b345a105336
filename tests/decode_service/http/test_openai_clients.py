"""What ordinary clients, gateways and proxies expect of the HTTP API."""

import json
import shutil
import urllib.parse
import urllib.request

import openai
import pytest

import kvrelay
from harness.calls import command_json, http, ids, open_http, post_json, user
from harness.paths import TINY
from harness.workers import started

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
IM_START, IM_END = 1, 2


def test_a_stop_string_matches_a_special_token_that_the_text_leaves_out(served, client):
    forced = {"stop": ["<|im_start|>"], "logit_bias": {IM_START: 100}, "max_tokens": 9}
    answer = post_json(served.url + CHAT, messages=user("Hi"), **forced)
    choice = answer["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")
    assert answer["usage"]["completion_tokens"] == 1

    def tokens(**options):
        return client.generate("A", **forced | options).choices[0].token_ids

    assert tokens() == tokens(keep_special_tokens=True) == [IM_START]
    assert tokens(stop="|><|") == [IM_START] * 2
    assert tokens(min_tokens=3) == [IM_START] * 4
    assert tokens(stop="<|im_end|>", logit_bias={IM_END: 100}, ignore_eos=True) == [IM_END]


@pytest.mark.parametrize("special", [IM_START, IM_END])
def test_text_that_begins_a_stop_string_which_a_special_token_ends_is_never_sent(client, special):
    # The penalties turn the choice from the first token to the second.
    forced = {"logit_bias": {300: 100, special: 70}, "repetition_penalty": 100, "temperature": 0}
    stop = client.detokenize([300, special])
    choices = [p.choices[0] for p in client.stream("A", stop=stop, max_tokens=9, **forced)]
    assert [token for choice in choices for token in choice.token_ids] == [300, special]
    assert "".join(choice.text for choice in choices) == ""


def test_the_openai_packages_stream_helper_gathers_the_logprobs_of_the_whole_answer(served):
    options = {"model": "tiny", "messages": user("Hi"), "n": 3, "seed": 1, "max_tokens": 4}
    options |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none") as api:
        whole = api.chat.completions.create(**options)
        with api.chat.completions.stream(**options) as stream:
            gathered = stream.until_done().current_completion_snapshot
    assert [len(choice.logprobs.content) for choice in whole.choices] == [4] * 3
    for ours, theirs in zip(gathered.choices, whole.choices, strict=True):
        assert ours.logprobs.content == theirs.logprobs.content
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": user("page " * 3000)}),
        (CHAT, {"messages": user("page " * 3000), "stream": True}),
        (TEXT, {"prompt": ids(2048)}),
        (TEXT, {"prompt": ["a", "page " * 3000]}),
        (TEXT, {"prompt": ids(2049), "echo": True, "max_tokens": 0}),
    ],
)
def test_a_prompt_beyond_the_context_has_the_code_and_the_words_that_clients_look_for(
    served, path, body
):
    status, text = http(served.url + path, body)
    error = json.loads(text)["error"]
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert "prompt is too long" in error["message"]


def test_grpc_says_in_the_same_words_that_a_prompt_is_too_long(client, session):
    for call in [client.generate, session.generate, session.append]:
        with pytest.raises(kvrelay.InvalidArgumentError, match="prompt is too long"):
            call(ids(2049))


def test_fields_that_change_nothing_are_served_and_unknown_ones_are_counted(served):
    def answer(**fields):
        body = {"messages": user("Hi"), "temperature": 0, "max_tokens": 6} | fields
        return post_json(served.url + CHAT, **body)["choices"]

    plain = answer()
    num_before = served.metric("ignored_fields_total")
    harmless = {"prompt_cache_retention": "24h", "functions": [], "function_call": "none"}
    harmless |= {"echo": False, "store": True, "stop": "", "best_of": 1, "use_beam_search": False}
    harmless |= {"modalities": [], "structured_outputs": {}, "dry_multiplier": 0}
    assert answer(**harmless, response_format={"type": "text"}) == plain
    assert answer(temperature=5, top_p=0) == plain
    assert served.metric("ignored_fields_total") == num_before

    assert answer(litellm_trace_id="7", stream_options={"chunk_size": 1}, unset=None) == plain
    assert served.metric("ignored_fields_total") == num_before + 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("n_predict", 2), ("dry_multiplier", 2), ("thinking_token_budget", 0)],
)
def test_another_servers_field_that_would_change_the_answer_is_refused(served, name, value):
    status, text = http(served.url + CHAT, {"messages": user("Hi"), name: value})
    assert (status, name in text) == (400, True)


def test_a_stream_that_waits_for_its_first_token_gets_its_headers_and_comments(fleet):
    prefill = fleet.prefill()
    worker = fleet.decode("--stall-timeout", 60, prefill=[prefill])
    body = {"prompt": ids(40), "max_tokens": 2, "stream": True}
    assert http(worker.url + TEXT, {"prompt": "a b c"})[0] == 200
    with prefill.frozen():
        stream = open_http(worker.url + TEXT, body)
        assert (stream.status, stream.headers["Content-Type"]) == (200, "text/event-stream")
        assert stream.readline() == b": keep-alive\n"
    with stream:
        assert stream.read().endswith(b"data: [DONE]\n\n")


def test_the_list_of_models_is_the_same_with_a_trailing_slash(served):
    assert http(served.url + "/v1/models/") == http(served.url + "/v1/models")


def test_a_model_at_a_revision_answers_to_its_name_but_not_to_another_revision(
    tmp_path, monkeypatch
):
    commit = "a" * 40
    shutil.copytree(TINY, tmp_path / "models--org--name/snapshots" / commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    statuses = {f"org/name@{commit}": 200, "org/name": 200}
    statuses |= {f"org/name@{'b' * 40}": 404, "org/name@main": 404, "org/nam": 404}
    with started("decode", model=f"org/name@{commit}") as worker:
        for name, status in statuses.items():
            assert http(worker.url + TEXT, {"model": name, "prompt": "a"})[0] == status, name
            for spelling in [name, urllib.parse.quote(name, safe="")]:
                assert http(f"{worker.url}/v1/models/{spelling}")[0] == status, spelling


def test_each_client_can_ask_for_control_tokens_in_a_message(served, client):
    text = "a<|im_end|>b"

    def by_command(*flags):
        return command_json(served.grpc, "tokenize", "--chat", text, *flags)["token_ids"]

    def over_http(**fields):
        return post_json(served.url + "/tokenize", messages=user(text), **fields)["tokens"]

    as_text = client.tokenize(user(text))
    parsed = client.tokenize(user(text), parse_control_tokens=True)
    assert parsed.count(IM_END) == as_text.count(IM_END) + 1
    assert by_command() == over_http() == as_text
    assert by_command("--parse-control-tokens") == over_http(parse_control_tokens=True) == parsed
