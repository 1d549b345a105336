"""Tools and structured output over gRPC, through the Python client and the command."""

import codecs
import json
import re

import pydantic
import pytest

import kvrelay
from harness.agent import CITIES, CITY, HISTORY, ONE_CALL, QUESTION, TOOLS
from harness.calls import command, command_json, post_json
from kvrelay._replies import stream
from kvrelay._requests import generate_fields

TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "tag"}}
CALL_FLAGS = ["--tools", json.dumps(TOOLS), "--tool-choice", "weather", "--temperature", 0]


@pytest.mark.sanitized
def test_a_call_comes_whole_and_its_pieces_add_up_to_it(client):
    whole = client.generate(QUESTION, **ONE_CALL, seed=1, n=2)
    for choice in whole.choices:
        (call,) = choice.tool_calls
        assert (choice.text, choice.finish_reason, call.name) == ("", "tool_calls", "weather")
        assert json.loads(call.arguments)["city"] in CITIES
    pieces = client.stream(QUESTION, **ONE_CALL, seed=1, n=2)
    assert kvrelay.join_pieces(pieces).choices == whole.choices
    assert client.model_info().tool_format == "generic"


def test_a_stream_resumes_exactly_after_any_token_of_a_call(client):
    whole = client.generate(QUESTION, **ONE_CALL, seed=1)
    (call,) = whole.tool_calls
    fields = generate_fields(QUESTION, {**ONE_CALL, "seed": 1})
    rests = []
    for count in range(1, len(whole.token_ids)):
        resume = [{"token_ids": whole.token_ids[:count]}]
        rest = kvrelay.join_pieces(stream(client._inference, {**fields, "resume": resume}))
        assert (rest.token_ids, rest.text) == (whole.token_ids[count:], "")
        assert rest.choices[0].finish_reason == "tool_calls"
        rests += rest.tool_calls
    assert rests[0] == call
    within = [piece.arguments for piece in rests if not piece.name]
    assert within and all(call.arguments.endswith(arguments) for arguments in within)
    assert {piece.id for piece in rests if piece.name} == {call.id}


def test_the_prompt_holds_the_tools_the_calls_and_the_results(client):
    prompt = client.detokenize(client.tokenize(HISTORY, tools=TOOLS))
    for text in ('"enum"', "@Oslo@", "~Rome~", "& four &", "^ five ^"):
        assert text in prompt


def test_a_final_message_is_continued(client):
    chat = [*QUESTION, {"role": "assistant", "content": "It is"}]
    prompt = client.detokenize(client.tokenize(chat, continue_final_message=True))
    assert prompt.endswith("assistant\nIt is")


class Verdict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    is_warm: bool


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"json_schema": CITY}, r'\{\s*"city"\s*:\s*"(Oslo|Rome)"\s*\}'),
        ({"json_schema": Verdict}, r'\{\s*"is_warm"\s*:\s*(true|false)\s*\}'),
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"choices": ["a.c", "warm"]}, r"a\.c|warm"),
        ({"grammar": 'root ::= "x" ("y" | "z")'}, "x[yz]"),
        ({"structural_tag": TAG}, "tag"),
    ],
)
def test_an_answer_has_the_form_that_was_asked_for(client, option, pattern):
    assert re.fullmatch(pattern, client.generate(QUESTION, max_tokens=200, seed=1, **option).text)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"chat": {"messages": QUESTION, "tool_choice": {"mode": 7}}}, "mode must be"),
        ({"chat": {"messages": [{"role": "user", "reasoning": "so"}]}}, "role assistant"),
        ({"chat": {"messages": [{"role": "user", "tool_call_id": "a"}]}}, "role tool"),
        ({"text": "a", "structured_output": {}}, "structured_output is empty"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(client, fields, cause):
    with pytest.raises(kvrelay.InvalidArgumentError, match=cause):
        client._inference.call("Generate", **fields)


def test_the_client_refuses_two_forms_and_a_tool_of_another_shape(client):
    with pytest.raises(kvrelay.InvalidArgumentError, match="exclude each other"):
        client.generate("a", regex="a", choices=["a"])
    with pytest.raises(kvrelay.InvalidArgumentError, match="input_schema"):
        client.generate(QUESTION, tools=[{"name": "f", "input_schema": CITY}])


def test_a_turn_over_http_makes_a_call(served):
    url = f"{served.url}/v1/sessions"
    session_id = post_json(url)["session"]["id"]
    tool = {"name": "weather", "parameters_json": json.dumps(CITY)}
    chat = {"messages": QUESTION, "tools": [tool], "tool_choice": {"name": "weather"}}
    (choice,) = post_json(f"{url}/{session_id}/generate", chat=chat)["choices"]
    with served.client() as client:
        client.session(session_id).delete()
    assert choice["finish_reason"] == "FINISH_REASON_TOOL_CALLS"
    assert json.loads(choice["tool_calls"][0]["call"]["arguments_json"])["city"] in CITIES


def test_the_command_runs_a_tool_loop_in_a_session(client, target):
    turn = ["generate", "--session", "s", *CALL_FLAGS]
    printed = command(target, *turn, "--prompt", "Warm?").stdout
    call_id, arguments = re.fullmatch(r"call (\w+) weather (.*)\n", printed).groups()
    assert json.loads(arguments)["city"] in CITIES
    (choice,) = command_json(target, *turn, "--tool-result", f"{call_id}=a=4")["choices"]
    assert choice["finish_reason"] == "tool_calls"
    result = {"role": "tool", "tool_call_id": call_id, "content": "a=4"}
    assert client.find_session("s").contents().messages[2] == result
    shown = command(target, "session", "info", "s", "--contents").stdout
    assert re.search(f"call +{call_id} weather", shown)
    assert re.search(f"result of +{call_id}", shown)


def test_the_chat_command_takes_the_line_after_a_call_as_its_result(client, target):
    assert command(target, "chat", "--session", "s", *CALL_FLAGS, stdin="Warm?\n4\n").stdout
    _, answer, result, _ = client.find_session("s").contents().messages
    assert result == {"role": "tool", "content": "4", "tool_call_id": answer["tool_calls"][0]["id"]}


def test_the_command_takes_each_form(target, tmp_path):
    def answer(*flags):
        result = command(target, "generate", "--prompt", "a", "--seed", 1, *flags)
        assert result.returncode == 0, result.stderr
        return result.stdout

    wrapped = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    (tmp_path / "schema").write_bytes(codecs.BOM_UTF8 + json.dumps(wrapped, indent=2).encode())
    (tmp_path / "grammar").write_text('root ::= "xy"\n')
    for schema in (json.dumps(CITY), tmp_path / "schema"):
        assert json.loads(answer("--json-schema", schema))["city"] in CITIES
    assert answer("--regex", "a{3}") == "aaa\n"
    assert answer("--choice", "x,y", "--choice", "z") in ("x,y\n", "z\n")
    assert answer("--grammar", tmp_path / "grammar") == "xy\n"
    assert command(target, "generate", "--prompt=a", "--regex=a", "--choice=b").returncode == 2
