"""What a request to the Messages API puts into the prompt, and what is refused."""

import json
import re

import anthropic
import pytest

from harness.calls import http, user
from harness.messages_api import PAINT, ask, body, sdk, thinking_model
from harness.workers import started


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    model = thinking_model(tmp_path_factory.mktemp("thinker") / "model")
    with started("decode", "--served-model-name", "tiny", model=model) as worker:
        yield worker


def shown_prompt(worker, **fields):
    """The prompt, which the template of thinking_model() raises if it has the word SHOW."""
    with pytest.raises(anthropic.BadRequestError) as raised:
        sdk(worker).beta.messages.create(**ask(**fields))
    return re.search("BEGIN(.*)END", raised.value.body["error"]["message"], re.DOTALL)[1]


def text_block(text, **more):
    return {"type": "text", "text": text, **more}


def test_the_template_gets_a_conversation_like_claude_codes_in_order(thinker):
    cached = {"cache_control": {"type": "ephemeral"}}
    answer = [
        {"type": "thinking", "thinking": "Hm.", "signature": "of another server"},
        {"type": "redacted_thinking", "data": "secret"},
        text_block("Look"),
        text_block("ing."),
        {"type": "tool_use", "id": "toolu_1", "name": "ls", "input": {"z": 1, "a": "é"}},
    ]
    second_call = {"type": "tool_use", "id": "toolu_2", "name": "cat", "input": {}}
    listed = [text_block("x"), text_block("y")]
    results = [
        text_block("Go on."),
        {"type": "tool_result", "tool_use_id": "toolu_1", "content": listed},
        {"type": "tool_result", "tool_use_id": "toolu_2", "content": "no file", "is_error": True},
    ]
    num_ignored = thinker.metric("ignored_fields_total")
    prompt = shown_prompt(
        thinker,
        system=[text_block("x-anthropic-billing-header: 1"), text_block("SHOW", **cached)],
        messages=[
            {"role": "system", "content": "Be brief."},
            *user("One."),
            *user([text_block("Two."), text_block("Three.", **cached)]),
            {"role": "system", "content": "Gone.", "clear_at": "next_user_message"},
            {"role": "assistant", "content": answer},
            {"role": "assistant", "content": [second_call]},
            *user(results),
            {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"},
        ],
        tools=[{"name": "ls", "input_schema": {}, "input_examples": [{"z": 2}], **cached}],
        metadata={"user_id": "ada"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )
    assert prompt.split("<|im_end|>\n") == [
        '<|im_start|>tools\nls: Examples of its input: [{"z":2}]',
        "<|im_start|>system\nSHOW\nBe brief.",
        "<|im_start|>user\nOne.\nTwo.\nThree.",
        "<|im_start|>assistant\n<think>Hm.</think>Looking."
        '<tool_call>{"name": "ls", "arguments": {"z": 1, "a": "é"}}</tool_call>'
        '<tool_call>{"name": "cat", "arguments": {}}</tool_call>',
        "<|im_start|>tool\nls: x\ny",
        "<|im_start|>tool\ncat: Error: no file",
        "<|im_start|>user\nGo on.\nHurry.",
        "<|im_start|>assistant\n",
    ]
    assert thinker.metric("ignored_fields_total") == num_ignored


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({}, "False,,"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, "False,none,"),
        ({"thinking": {"type": "adaptive"}}, "True,,"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, "True,,2000"),
        ({"output_config": {"effort": "high"}}, "True,high,"),
    ],
)
def test_the_template_is_told_how_much_to_think(thinker, fields, variables):
    assert shown_prompt(thinker, system="VARIABLES", **fields) == variables


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
RESULT = {"type": "tool_result", "tool_use_id": "a"}
UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
JSON = {"type": "json_schema", "schema": {"type": "object"}}
REFUSALS = [
    ({"max_tokens": None}, "max_tokens is missing"),
    ({"messages": []}, "messages must be a list"),
    ({"messages": [3]}, "messages[0] must be a JSON object"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
    ({"messages": user([IMAGE])}, 'messages[0].content[0].type "image" is not supported'),
    ({"messages": user([{"type": "document"}])}, '"document" is not supported'),
    ({"messages": [CALL, *user([RESULT | {"content": [IMAGE]}])]}, 'content[0].content[0].type "i'),
    ({"messages": [CALL, *user([RESULT | {"status": "running"}])]}, "content[0].status"),
    ({"messages": user([RESULT])}, "tool_use_id is not the id of an earlier"),
    ({"messages": [*user("a"), CALL]}, "ends with a tool_use block"),
    ({"system": [IMAGE]}, 'system[0].type "image"'),
    ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, '"web_search_20250305" is not'),
    ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
    ({"tools": [PAINT | {"defer_loading": True}]}, "tools[0].defer_loading"),
    ({"tools": [PAINT | {"input_schema": UNIQUE, "strict": True}]}, "uniqueItems"),
    ({"tools": [PAINT], "tool_choice": {"type": "tool", "name": "f"}}, "tool_choice names"),
    ({"tool_choice": {"type": "required"}}, "tool_choice.type"),
    ({"output_config": {"format": JSON | {"schema": UNIQUE}}}, "uniqueItems"),
    ({"output_config": {"effort": "some"}}, "output_config.effort"),
    ({"output_config": {"format": JSON}, "output_format": JSON}, "combined with output_format"),
    ({"output_format": JSON, "messages": [{"role": "assistant", "content": "{"}]}, "a prefill"),
    ({"thinking": {"type": "between_tools"}}, "thinking.type"),
    ({"stop_sequences": "a"}, "stop_sequences"),
    ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
    ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits"),
]


@pytest.mark.sanitized
def test_what_cannot_be_honoured_is_refused_by_name(served):
    for fields, complaint in REFUSALS:
        status, text = http(served.url + "/v1/messages", body(**fields))
        assert status == 400, fields
        assert complaint in json.loads(text)["error"]["message"]


def with_one_value_replaced(value, junk):
    yield junk
    if isinstance(value, dict):
        for key, member in value.items():
            yield from (value | {key: each} for each in with_one_value_replaced(member, junk))
    elif isinstance(value, list):
        for i, item in enumerate(value):
            for each in with_one_value_replaced(item, junk):
                yield [*value[:i], each, *value[i + 1 :]]


@pytest.mark.sanitized
def test_a_value_of_any_type_in_any_place_is_counted_or_refused(served):
    not_utf8 = {"type": "thinking", "thinking": "", "signature": "kvrelay:/w=="}
    thought = {"role": "assistant", "content": [not_utf8]}
    request = {
        "system": [text_block("a")],
        "messages": [thought, CALL, *user([RESULT | {"content": [text_block("b")]}])],
        "tools": [{"name": "f", "input_schema": {}, "input_examples": [{}]}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"format": JSON, "effort": "low"},
        "stop_sequences": ["a"],
        "context_management": {"edits": [{"type": "clear_thinking_1", "keep": {"type": "all"}}]},
    }
    url = served.url + "/v1/messages/count_tokens"
    assert http(url, request)[0] == 200
    for junk in [None, -1, "", [[]], {}]:
        for each in with_one_value_replaced(request, junk):
            assert http(url, json.dumps(each).encode())[0] in (200, 400), each
