"""/v1/responses through the openai package, with chat completions as the expected answers."""

import itertools
import json
from typing import Literal

import openai
import pydantic
import pytest

from harness.calls import http, post_json, user
from harness.checkpoints import tiny_copy
from harness.responses import SHORT, events_of, responses_of
from harness.workers import started

WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "Today's weather.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
    "strict": True,
}
CALL = {**SHORT, "max_output_tokens": 999, "tools": [WEATHER]}
NAMED = {"type": "function", "name": "weather"}
SEARCH = {"type": "web_search"}


@pytest.fixture(scope="module")
def worker(shared_prefill):
    with started("decode", "--prefill", shared_prefill.grpc, "--remote-prefill-min", 0) as worker:
        yield worker


@pytest.fixture(scope="module")
def responses(worker):
    return responses_of(worker)


def assert_answers_as_chat(worker, response, messages):
    url = worker.url + "/v1/chat/completions"
    chat = post_json(url, messages=messages, temperature=0, max_tokens=6)
    assert response.output_text == chat["choices"][0]["message"]["content"]
    assert response.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert response.usage.output_tokens == chat["usage"]["completion_tokens"]


def kinds(events):
    """The types of the events, with each run of one type as one."""
    runs = itertools.groupby(event.type.removeprefix("response.") for event in events)
    return [kind for kind, _ in runs]


@pytest.mark.sanitized
def test_a_response_is_the_answer_to_its_chat_and_can_be_fetched_and_deleted(worker, responses):
    response = responses.create(input="A page", instructions="Be", metadata={"a": "b"}, **SHORT)
    assert_answers_as_chat(worker, response, [{"role": "system", "content": "Be"}, *user("A page")])
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.instructions, response.metadata) == ("Be", {"a": "b"})

    assert responses.retrieve(response.id) == response
    responses.delete(response.id)
    for call in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError, match=response.id):
            call(response.id)


def test_items_become_messages(worker, responses):
    said = [{"type": "output_text", "text": text} for text in ("A ", "page")]
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "brief"}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"role": "assistant", "content": said},
        *user("And?"),
    ]
    messages = [{"role": "system", "content": "Be\n\nbrief"}, *user("Hi")]
    messages += [{"role": "assistant", "content": "A page"}, *user("And?")]
    response = responses.create(instructions="Be", input=items, **SHORT)
    assert_answers_as_chat(worker, response, messages)


def test_a_stream_has_every_event_in_order_and_adds_up_to_the_response(responses):
    events = list(responses.create(input="A page", stream=True, **SHORT))
    assert kinds(events) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "".join(event.delta for event in events if event.type.endswith(".delta"))
    final = events[-1].response
    assert text == final.output_text == responses.create(input="A page", **SHORT).output_text
    assert responses.retrieve(events[0].response.id) == final


def test_parse_gets_an_instance_of_its_model_whole_or_streamed(responses):
    class Verdict(pydantic.BaseModel):
        colour: Literal["red", "green"]
        sure: bool

    request = {**SHORT, "max_output_tokens": 999, "input": "Which?", "text_format": Verdict}
    whole = responses.parse(**request)
    assert whole.status == "completed"
    assert isinstance(whole.output_parsed, Verdict)
    with responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == whole.output_parsed
    any_object = {"format": {"type": "json_object"}}
    assert responses.create(input="Hi", text=any_object, **SHORT).output_text.startswith("{")


@pytest.mark.sanitized
def test_a_tool_loop_gives_one_answer_with_and_without_previous_response_id(responses):
    with responses.stream(input="Weather?", tool_choice=NAMED, **CALL) as stream:
        assert kinds(stream)[2:] == [
            *("output_item.added", "function_call_arguments.delta"),
            *("function_call_arguments.done", "output_item.done", "completed"),
        ]
        first_id = stream.get_final_response().id
    (call,) = responses.retrieve(first_id).output
    assert (call.name, call.status) == ("weather", "completed")
    assert json.loads(call.arguments) in ({"city": "Oslo"}, {"city": "Lima"})

    def answer(output, items=(), **fields):
        result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
        response = responses.create(input=[*items, result], tools=[WEATHER], **SHORT, **fields)
        return response.output_text, response.usage.input_tokens

    stored = answer("Rain", previous_response_id=first_id)
    assert stored == answer("Rain", [*user("Weather?"), call], store=False)
    assert stored[1] < answer("Rain, and then some snow", previous_response_id=first_id)[1]


def test_reasoning_is_an_item_of_its_own_and_joins_its_answer_when_sent_back(fleet, tmp_path):
    model = tiny_copy(tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if reasoning_effort != 'none' %}<think>{% endif %}{% endif %}"
    )
    worker = fleet.decode(model=model)
    responses = responses_of(worker)
    events = list(responses.create(input="A page", stream=True, **SHORT))
    assert kinds(events)[4:6] == ["reasoning_text.delta", "reasoning_text.done"]
    final = events[-1].response
    assert [item.type for item in final.output] == ["reasoning"]
    assert final.output[0].content[0].text
    assert final.usage.output_tokens_details.reasoning_tokens == final.usage.output_tokens

    answer = {"role": "assistant", "content": "Yes"}
    prompt = "<|im_start|>user\nHi<|im_end|><|im_start|>assistant\n<think>Hm</think>Yes<|im_end|>"
    prompt += "<|im_start|>user\nSo?<|im_end|><|im_start|>assistant\n"
    expected = post_json(worker.url + "/v1/completions", prompt=prompt, temperature=0, max_tokens=6)
    for member, kind in [("content", "reasoning_text"), ("summary", "summary_text")]:
        thought = {"type": "reasoning", member: [{"type": kind, "text": "Hm"}]}
        items = [*user("Hi"), thought, answer, *user("So?")]
        response = responses.create(input=items, reasoning={"effort": "none"}, **SHORT)
        assert response.usage.input_tokens == expected["usage"]["prompt_tokens"]
        assert response.output_text.strip() == expected["choices"][0]["text"].strip()


def test_tools_that_are_not_functions_are_skipped_and_not_echoed(responses):
    skipped = [SEARCH, {"type": "custom", "name": "patch"}]
    response = responses.create(input="Hi", tools=[*skipped, WEATHER], **SHORT)
    assert [tool.name for tool in response.tools] == ["weather"]
    without = responses.create(input="Hi", tools=[WEATHER], **SHORT)
    assert response.usage.input_tokens == without.usage.input_tokens


def test_allowed_tools_narrows_the_choice(responses):
    tools = [WEATHER, {**WEATHER, "name": "tide"}]
    for name in ("weather", "tide"):
        choice = {"type": "allowed_tools", "mode": "required", "tools": [{**NAMED, "name": name}]}
        request = {**CALL, "tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        assert [call.name for call in responses.create(input="Hi", **request).output] == [name]


def test_a_schema_that_cannot_be_enforced_is_refused_only_for_a_strict_tool(responses):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tool = {"type": "function", "name": "f", "parameters": schema}
    assert responses.create(input="Hi", tools=[tool], **SHORT).tools[0].strict is False
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        responses.create(input="Hi", tools=[{**tool, "strict": True}], **SHORT)


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(fleet):
    worker = fleet.decode("--max-context", 128)
    responses = responses_of(worker)
    recent = [*user("Hi"), {"role": "assistant", "content": "Yes"}, *user("So?")]
    items = [*user("A page. " * 100), {"role": "assistant", "content": "No"}, *recent]
    request = {**SHORT, "input": items, "instructions": "Be"}
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(**request)
    assert refusal.value.code == "context_length_exceeded"
    response = responses.create(truncation="auto", **request)
    assert_answers_as_chat(worker, response, [{"role": "system", "content": "Be"}, *recent])


def test_what_cannot_be_honoured_is_refused_by_name(worker):
    def part(kind):
        return [{"role": "user", "content": [{"type": kind}]}]

    for field, value, named in [
        ("background", True, "background"),
        ("conversation", "conv_1", "conversation"),
        ("input", part("input_image"), "input_image"),
        ("input", part("input_file"), "input_file"),
        ("input", [{"type": "item_reference", "id": "a"}], "item_reference"),
        ("input", [{"type": "function_call_output", "call_id": "a", "output": ""}], "call_id"),
        ("input", [{"type": "reasoning", "encrypted_content": "a"}], "encrypted_content"),
        ("input", [{"role": "tool", "content": "a"}], "role"),
        ("input", [3], "input[0]"),
        ("input", [], "at least one"),
        ("tools", [{"type": "function", "function": {"name": "f"}}], "tools[0].name"),
        ("tool_choice", SEARCH, "web_search"),
        ("tool_choice", NAMED, "tool_choice.name"),
        ("tool_choice", "required", "no tool is a function"),
        ("text", {"format": {"type": "json_schema"}}, "text.format.schema"),
        ("include", ["message.output_text.logprobs"], "logprobs"),
        ("max_output_tokens", 0, "at least 1"),
        ("metadata", {"a": 1}, "strings"),
        ("truncation", "middle", "auto or disabled"),
    ]:
        body = {"input": "Hi", "tools": [SEARCH], field: value}
        status, text = http(worker.url + "/v1/responses", body)
        assert status == 400, body
        error = json.loads(text)["error"]
        assert error["param"] == field and named in error["message"], error


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("fields", [{"temperature": 1}, {**CALL, "tool_choice": NAMED}])
def test_a_stream_resumes_on_another_worker_after_any_event(worker, served, store, fields):
    def without_cache_hits(events):
        events[-1][1]["response"]["usage"].pop("input_tokens_details", None)
        for _, data in events:
            data.get("response", {}).pop("model", None)
        return events

    body = {**SHORT, **fields, "input": "A page", "resumable": True, "store": store}
    whole = without_cache_hits(events_of(worker, body))
    for cut in range(1, len(whole)):
        rest = events_of(served, {**body, "resume": [id for id, _ in whole[:cut]]})
        assert without_cache_hits(rest) == whole[cut:], cut
    final = whole[-1][1]["response"]
    status, text = http(f"{served.url}/v1/responses/{final['id']}")
    assert status == (200 if store else 404)
    assert json.loads(text).get("output") == (final["output"] if store else None)
