"""The Messages API, as Anthropic's own SDK sees it. The SDK checks each reply against its types."""

import contextlib
import json
import re
import signal
from typing import Literal

import anthropic
import pydantic
import pytest

from harness.calls import http, occupy, post_json, user
from harness.messages_api import COATS, PAINT, ask, body, both_ways, sdk, thinking_model
from harness.security import ADA
from harness.workers import started

PAGE_SIZE = 16
FORCED = {"tools": [PAINT], "tool_choice": {"type": "tool", "name": "paint"}, "max_tokens": 400}
THINKING = {
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "messages": user("Hi"),
    "max_tokens": 400,
}


@pytest.fixture(scope="module")
def api(served):
    with sdk(served) as client:
        yield client


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    model = thinking_model(tmp_path_factory.mktemp("thinker") / "model")
    with started("decode", "--served-model-name", "tiny", model=model) as worker:
        yield worker


def prompt_length(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def with_results(message, text):
    """The two messages with which a client goes on after the calls in `message`."""
    calls = [block for block in message.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": text} for call in calls]
    return [message.to_param(), {"role": "user", "content": results}]


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"temperature": 1.5, "top_k": 5}, {"top_p": 0.6}]
)
def test_a_message_has_the_text_and_the_counts_of_a_chat_completion(served, api, sampling):
    sampling = {"temperature": 1, "seed": 4, **sampling}
    chat = [{"role": "system", "content": "Be brief."}, *user("What is a page?")]
    url = served.url + "/v1/chat/completions"
    expected = post_json(url, messages=chat, max_tokens=8, **sampling)
    message = both_ways(api, system="Be brief.", messages=chat[1:], extra_body=sampling)
    assert [block.text for block in message.content] == [
        expected["choices"][0]["message"]["content"]
    ]
    assert (message.stop_reason, message.stop_sequence) == ("max_tokens", None)
    assert message.usage.output_tokens == 8
    count = api.messages.count_tokens(model="tiny", system="Be brief.", messages=chat[1:])
    assert count.input_tokens == prompt_length(message) == expected["usage"]["prompt_tokens"]


def test_a_stop_sequence_is_cut_off_and_named(api):
    text = api.messages.create(**ask(max_tokens=12)).content[0].text
    stop = text[8:14]
    message = both_ways(api, max_tokens=12, stop_sequences=["\0", stop])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)
    assert message.content[0].text == text[: text.index(stop)]


def test_a_prefill_is_continued(served, api):
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nA page"
    expected = post_json(served.url + "/v1/completions", prompt=prompt, max_tokens=8, temperature=0)
    message = both_ways(api, messages=[*user("Hi"), {"role": "assistant", "content": "A page"}])
    assert message.content[0].text == expected["choices"][0]["text"]
    assert prompt_length(message) == expected["usage"]["prompt_tokens"]


@pytest.mark.sanitized
def test_a_tool_is_called_and_its_result_is_answered(api):
    first = both_ways(api, **FORCED)
    [call] = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "paint")
    assert call.input in COATS
    messages = ask()["messages"] + with_results(first, "Painted.")
    second = both_ways(api, messages=messages, tools=[PAINT], tool_choice={"type": "none"})
    assert [block.type for block in second.content] == ["text"]
    assert prompt_length(second) > prompt_length(first)


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_tool_runner_goes_on_without_a_thread(api, stream):
    calls = []

    @anthropic.beta_tool(input_schema=PAINT["input_schema"])
    def paint(colour: str, glossy: bool) -> str:
        calls.append({"colour": colour, "glossy": glossy})
        return "Painted."

    request = ask(**FORCED | {"tools": [paint]})
    api.beta.messages.tool_runner(**request, stream=stream, max_iterations=2).until_done()
    assert len(calls) == 2 and all(call in COATS for call in calls)


def test_any_allows_several_calls_unless_parallel_use_is_disabled(api):
    def calls(seed, **choice):
        fields = FORCED | {"tool_choice": {"type": "any", **choice}}
        return both_ways(api, **fields, extra_body={"seed": seed, "temperature": 2})

    for seed in range(30):
        message = calls(seed)
        if message.stop_reason == "tool_use" and len(message.content) > 1:
            break
    assert len({call.id for call in message.content}) == len(message.content) > 1
    assert all(call.input in COATS for call in message.content)
    assert len(calls(seed, disable_parallel_tool_use=True).content) == 1


def test_a_call_that_is_cut_off_anywhere_gives_a_reply_that_can_be_read(api):
    whole = api.messages.create(**ask(**FORCED))
    inputs = []
    for limit in range(1, whole.usage.output_tokens):
        request = ask(**FORCED | {"max_tokens": limit})
        message = api.messages.create(**request)
        with api.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
        assert message.stop_reason == streamed.stop_reason == "max_tokens"
        assert [each.type for each in message.content] == [each.type for each in streamed.content]
        inputs += [block.input for block in message.content if block.type == "tool_use"]
    assert inputs[0] == {}
    assert all(each in ({}, whole.content[0].input) for each in inputs)


def test_turn_ten_of_a_tool_loop_computes_only_its_new_tokens(api):
    messages, num_before = user("Paint all ten doors."), 0
    for turn in range(10):
        message = api.messages.create(**ask(messages=messages, **FORCED))
        num_new = prompt_length(message) - num_before
        assert turn == 0 or message.usage.input_tokens < num_new + PAGE_SIZE
        num_before = prompt_length(message)
        messages += with_results(message, f"Door {turn} is done.")
    assert num_before > 5 * num_new


def test_max_tokens_of_zero_only_fills_the_cache(api):
    messages = user("Warm this up. " * 10)
    first = api.messages.create(**ask(messages=messages, max_tokens=0))
    assert (first.content, first.stop_reason, first.usage.output_tokens) == ([], "max_tokens", 0)
    second = both_ways(api, messages=messages, max_tokens=0)
    assert second.usage.input_tokens <= PAGE_SIZE < first.usage.input_tokens
    assert api.messages.create(**ask(messages=messages)).usage.input_tokens <= PAGE_SIZE


def test_parse_gives_an_object_of_the_callers_class(api):
    class Door(pydantic.BaseModel):
        wood: Literal["oak", "ash"]
        is_open: bool

    message = api.messages.parse(**ask(max_tokens=400), output_format=Door)
    assert isinstance(message.parsed_output, Door)
    assert message.stop_reason == "end_turn"
    older = {"output_format": {"type": "json_schema", "schema": Door.model_json_schema()}}
    Door.model_validate_json(both_ways(api, max_tokens=400, extra_body=older).content[0].text)


def test_thinking_comes_in_a_block_before_the_text_or_the_call(thinker):
    api = sdk(thinker)
    shown = both_ways(api, **THINKING)
    assert [block.type for block in shown.content] == ["thinking", "text"]
    assert shown.content[0].thinking and shown.content[0].signature
    omitted = both_ways(api, **THINKING | {"thinking": {"type": "adaptive", "display": "omitted"}})
    assert (omitted.content[0].thinking, omitted.content[1]) == ("", shown.content[1])

    def count(*blocks):
        messages = [*user("Hi"), {"role": "assistant", "content": blocks}, *user("Why?")]
        return api.messages.count_tokens(model="tiny", messages=messages).input_tokens

    assert count(*omitted.content) == count(*shown.content) > count(shown.content[1])
    called = both_ways(api, **THINKING | FORCED)
    assert [block.type for block in called.content] == ["thinking", "tool_use"]
    assert [block.type for block in both_ways(api).content] == ["text"]


def test_a_stream_nests_its_blocks_and_resumes_after_any_event(thinker):
    request = body(**THINKING | FORCED, temperature=0, stream=True, resumable=True)

    def stream(received):
        status, text = http(thinker.url + "/v1/messages", request | {"resume": received})
        assert status == 200, text
        # A worker that resumes finds more of the prompt in its cache.
        text = re.sub(r'input_tokens":\d+', 'input_tokens":0', text)
        return re.findall(r"id: (.*)\nevent: (.*)\ndata: (.*)\n\n", text)

    whole = stream([])
    events = [json.loads(data) for _, _, data in whole]
    assert [name for _, name, _ in whole] == [event["type"] for event in events]
    order = "".join(f"{each['type']}{each.get('index', '')} " for each in events)
    block = "content_block_start{0} (content_block_delta{0} )+content_block_stop{0} ".format
    assert re.fullmatch(f"message_start {block(0)}{block(1)}message_delta message_stop ", order)
    for cut in range(1, len(whole)):
        assert stream([id for id, _, _ in whole[:cut]]) == whole[cut:], cut


def test_a_call_goes_on_at_another_worker(served, fleet):
    other = fleet.decode("--served-model-name", "tiny")
    request = body(**FORCED, stream=True, resumable=True, temperature=1, seed=1)
    text = http(served.url + "/v1/messages", request)[1]
    events = re.findall(r"id: (.*)\nevent: .*\ndata: (.*)\n\n", text)
    cut = len(events) // 2
    assert "input_json_delta" in events[cut][1]
    resume = {"resumable": True, "temperature": 1, "resume": [id for id, _ in events[:cut]]}
    rest = sdk(other).messages.create(**ask(**FORCED, extra_body=resume), stream=True)
    assert [each.to_dict() for each in rest][:-2] == [json.loads(d) for _, d in events[cut:-2]]


def test_a_full_context_ends_an_answer_and_refuses_a_prompt_in_anthropics_words(fleet):
    api = sdk(fleet.decode("--served-model-name", "tiny", "--max-context", 32))
    message = both_ways(api, max_tokens=32000)
    assert message.stop_reason == "model_context_window_exceeded"
    messages = user("page " * 100)
    count = api.messages.count_tokens(model="tiny", messages=messages).input_tokens
    for stream in [False, True]:
        with pytest.raises(anthropic.BadRequestError) as raised:
            api.messages.create(**ask(messages=messages), stream=stream)
        error = raised.value.body["error"]
        assert error["message"].startswith(f"prompt is too long: {count} tokens > 31 maximum")


def test_errors_have_anthropics_shape_and_the_key_comes_in_either_header(fleet, tmp_path):
    (tmp_path / "keys").write_text(f"{ADA} ada")
    worker = fleet.decode("--served-model-name", "tiny", "--api-keys-file", tmp_path / "keys")
    api = sdk(worker, api_key=ADA)
    assert api.messages.create(**ask()).content
    assert sdk(worker, api_key=None, auth_token=ADA).messages.create(**ask()).content
    for client, request, exception, kind in [
        (sdk(worker), ask(), anthropic.AuthenticationError, "authentication_error"),
        (api, ask(model="other"), anthropic.NotFoundError, "not_found_error"),
        (api, ask(max_tokens=-1), anthropic.BadRequestError, "invalid_request_error"),
    ]:
        with pytest.raises(exception) as raised:
            client.messages.create(**request)
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", kind)
    for path, sent, status in [("", None, 405), ("", b"{", 400), ("/batches", {}, 404)]:
        reply = http(f"{worker.url}/v1/messages{path}", sent, {"x-api-key": ADA})
        assert (reply[0], json.loads(reply[1])["type"]) == (status, "error")


def test_a_failure_after_the_start_of_a_stream_is_raised_by_the_sdk(fleet):
    worker = fleet.decode("--served-model-name", "tiny", "--max-batch", 1, "--drain-timeout", 0.1)
    with contextlib.closing(occupy(fleet.client(worker))):
        stream = sdk(worker).messages.create(**ask(), stream=True)
        worker.stop(signal.SIGTERM)
    with pytest.raises(anthropic.APIStatusError) as raised:
        list(stream)
    assert raised.value.body["error"]["type"] == "overloaded_error"
